"""Where an engine keeps what it has computed, for other engines and for after a restart."""

from typing import TYPE_CHECKING

from pyllama._support.lazy import lazy_names
from pyllama.stores.memory import MemoryStore
from pyllama.stores.protocol import Store
from pyllama.stores.redis import RedisStore

__all__ = ["DirectoryStore", "MemoryStore", "RedisStore", "Store"]

if TYPE_CHECKING:
    from pyllama.stores.directory import DirectoryStore
else:  # every engine imports this package, and filelock is slow to import
    __getattr__ = lazy_names(__name__, {"DirectoryStore": "directory"})
