"""A store in Redis, which machines may share. docs/architecture.md gives the layout."""

import contextlib
import math
import secrets
import urllib.parse
from collections.abc import Iterator
from functools import partial
from typing import Any

from pyllama._support.extras import needs_extra
from pyllama._support.system.fork import PerProcess
from pyllama.stores.entries import check_data, entry_name
from pyllama.stores.redis_url import connection_settings

# Under 1 MB, the lowest that a server's limit on one value can be set. With Redis's header, a
# piece of a full 512 KiB would be rounded up by its allocator, to a quarter more.
_PIECE_BYTES = 512 * 1024 - 64
_BYTES_PER_ROUND_TRIP = 16 * _PIECE_BYTES
_PARTIAL_EXPIRY_SECONDS = 60
_MAX_SECONDS = 10**9


class RedisStore:
    """Keeps each entry for `expiry` seconds after its last `put`; None leaves that to Redis.

    `url` is redis://, rediss:// or unix://, as redis-py reads it. Nothing connects until the
    first call. `timeout` bounds each wait for the server, and a failure is an `OSError`.
    """

    def __init__(
        self,
        url: str,
        *,
        expiry: float | None = 24 * 60 * 60,
        prefix: str = "pyllama:",
        timeout: float = 2.0,
    ) -> None:
        for name, text in (("url", url), ("prefix", prefix)):
            if not isinstance(text, str):
                raise TypeError(f"{name} must be a str, not {type(text).__name__}")
        _check_seconds("timeout", timeout)
        if expiry is not None:
            _check_seconds("expiry", expiry)
        self._expiry_ms = None if expiry is None else math.ceil(expiry * 1000)
        self._prefix = prefix
        with needs_extra("redis", "RedisStore"):
            settings = connection_settings(url, timeout)
        self._new_client = partial(_make_client, settings)
        self._idle: PerProcess[list[Any]] = PerProcess(list)
        self._idle.get().append(self._new_client())
        self._password: str | None = settings.get("password")
        parts = urllib.parse.urlsplit(url)
        self._address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def get(self, key: str) -> bytes | None:
        name = self._name(key)
        with self._client() as client:
            pieces = client.lrange(name, 0, -1)
        return b"".join(pieces) if pieces else None

    def put(self, key: str, data: bytes) -> None:
        name = self._name(key)
        check_data(data)
        # Built under a name of its own and renamed, so that no reader or writer meets half of it.
        unfinished = f"{self._prefix}partial:{secrets.token_hex(16)}"
        with self._client() as client:
            _check_fits(client, len(data))
            self._upload(client, unfinished, data)
            transaction = client.pipeline().rename(unfinished, name)
            if self._expiry_ms is None:
                transaction.persist(name)
            else:
                transaction.pexpire(name, self._expiry_ms)
            transaction.execute()

    def delete(self, key: str) -> None:
        name = self._name(key)
        with self._client() as client:
            client.unlink(name)

    def close(self) -> None:
        """Close the connections that are idle. A later call connects again."""
        idle = self._idle.get()
        with contextlib.suppress(IndexError):  # another thread may take the last
            while True:
                idle.pop().connection_pool.disconnect()

    def __repr__(self) -> str:
        return f"RedisStore({self._address!r}, prefix={self._prefix!r})"

    def _name(self, key: str) -> str:
        return self._prefix + entry_name(key)

    def _upload(self, client: Any, name: str, data: bytes) -> None:
        import redis

        sent = 0
        for batch in _cut(memoryview(data), _BYTES_PER_ROUND_TRIP):
            pieces = _cut(batch, _PIECE_BYTES)
            sent += len(pieces)
            # One transaction, or a writer that died in between would leave the key for ever.
            transaction = client.pipeline().rpush(name, *pieces)
            try:
                held, _ = transaction.expire(name, _PARTIAL_EXPIRY_SECONDS).execute()
                if held != sent:
                    raise redis.ResponseError("it evicted an entry that was still being written")
            except redis.ResponseError:
                client.unlink(name)  # a full server should not stay full of our half
                raise

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        """A client for this call alone, which is used again only if the call ends well.

        After a Ctrl-C it might hold a lock, or give the next call the answer to this one.
        """
        import redis

        idle = self._idle.get()
        try:
            client = idle.pop()
        except IndexError:
            client = self._new_client()
        try:
            yield client
            idle.append(client)
        except redis.RedisError as error:
            client.connection_pool.disconnect()
            # redis-py quotes a failed command, data and all, and a server may quote a password.
            reason = str(error).rpartition("caused error: ")[2]
            if self._password:
                reason = reason.replace(self._password, "***")
            message = f"Redis at {self._address} failed: {reason}"
            if isinstance(error, redis.TimeoutError):
                raise TimeoutError(message) from None
            if isinstance(error, redis.ConnectionError):
                raise ConnectionError(message) from None
            raise OSError(message) from None


def _make_client(settings: dict[str, Any]) -> Any:  # redis-py's types mix sync and async clients
    import redis

    return redis.Redis(connection_pool=redis.ConnectionPool(**settings))


def _check_fits(client: Any, size: int) -> None:
    """Refuse an entry for which Redis would evict every other key, other programs' too."""
    import redis

    try:
        memory = client.info("memory")
    except redis.ResponseError:  # this user may not ask, so the limit cannot be known
        return
    if not (limit := memory.get("maxmemory")):
        return
    room = limit - memory.get("used_memory_startup", 0)
    if memory.get("maxmemory_policy") != "noeviction":
        # Redis holds an entry twice while it is replaced or read, and must keep others beside it.
        room //= 3
    if size > room:
        raise redis.ResponseError(
            f"an entry of {size:,} bytes is past the {max(room, 0):,} that its maxmemory of "
            f"{limit:,} allows for one; raise maxmemory"
        )


def _cut(data: memoryview, size: int) -> list[memoryview]:
    """At least one piece, since Redis has no empty list."""
    return [data[start : start + size] for start in range(0, max(len(data), 1), size)]


def _check_seconds(name: str, seconds: float) -> None:
    if not isinstance(seconds, int | float) or isinstance(seconds, bool):
        raise TypeError(f"{name} must be a number of seconds, not {type(seconds).__name__}")
    if not 0 < seconds <= _MAX_SECONDS:
        raise ValueError(f"{name} must be above 0 and at most {_MAX_SECONDS:,} s, not {seconds}")
