"""What `Llama.set_cache` takes. These only configure the engine's prefix cache."""

import os
from typing import Any

_DEFAULT_BYTES = 2 << 30


class BaseLlamaCache:
    def __init__(self, capacity_bytes: int = _DEFAULT_BYTES) -> None:
        self.capacity_bytes = capacity_bytes

    def engine_params(self) -> dict[str, Any]:
        """The arguments that give an `Engine` this cache."""
        raise TypeError(
            f"a {type(self).__name__} cannot be the cache, since the engine keeps prefixes itself; "
            "use a LlamaRAMCache or a LlamaDiskCache"
        )


class LlamaRAMCache(BaseLlamaCache):
    """Limits the memory for prefixes that have left the context."""

    def engine_params(self) -> dict[str, Any]:
        return {"max_parked_bytes": int(self.capacity_bytes)}


class LlamaDiskCache(BaseLlamaCache):
    """Keeps prefixes in a folder too, where later processes find them."""

    def __init__(
        self,
        cache_dir: str | os.PathLike[str] = ".cache/llama_cache",
        capacity_bytes: int = _DEFAULT_BYTES,
    ) -> None:
        super().__init__(capacity_bytes)
        self.cache_dir = cache_dir

    def engine_params(self) -> dict[str, Any]:
        from pyllama.stores import DirectoryStore  # its file lock is slow to import

        return {"store": DirectoryStore(self.cache_dir, int(self.capacity_bytes))}


LlamaCache = LlamaRAMCache
