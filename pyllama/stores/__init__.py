"""Where an engine keeps conversations between their turns."""

from pyllama.stores.directory import DirectoryStore
from pyllama.stores.memory import MemoryStore
from pyllama.stores.protocol import Store
from pyllama.stores.redis import RedisStore

__all__ = ["DirectoryStore", "MemoryStore", "RedisStore", "Store"]
