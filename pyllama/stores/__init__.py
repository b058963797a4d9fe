"""Where an engine keeps conversations between their turns."""

from pyllama.stores._directory import DirectoryStore
from pyllama.stores._memory import MemoryStore
from pyllama.stores._protocol import Store
from pyllama.stores._redis import RedisStore

__all__ = ["DirectoryStore", "MemoryStore", "RedisStore", "Store"]
