"""A store in Redis, which several machines may share.

An entry is a Redis list of pieces, because a server may refuse one large value. For 1 MB of data,
`put("abc", data)` sends:

    INFO memory                             is the entry too large for this server?
    MULTI
    RPUSH pyllama:partial:RANDOM PIECE PIECE
    EXPIRE pyllama:partial:RANDOM 60        if the writer dies, Redis removes the list
    EXEC
    MULTI
    RENAME pyllama:partial:RANDOM pyllama:ba7816bf...f20015ad
    PEXPIRE pyllama:ba7816bf...f20015ad 86400000
    EXEC

The entry gets its real name only when it is whole, so no reader sees part of it. `get` is one
LRANGE. docs/architecture.md specifies the layout, which must not change.
"""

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

# A server's limit on one value can be set as low as 1 MB, so a piece stays under that. The 64 bytes
# leave room for Redis's own header: past 512 KiB, its allocator would round up by a quarter.
_PIECE_BYTES = 512 * 1024 - 64
_BYTES_PER_ROUND_TRIP = 16 * _PIECE_BYTES
_PARTIAL_EXPIRY_SECONDS = 60
_MAX_SECONDS = 10**9


class RedisStore:
    """Keeps each entry for `expiry` seconds after its last `put` or `touch`, or with None for ever.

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

    def touch(self, key: str) -> bool:
        name = self._name(key)
        with self._client() as client:
            if self._expiry_ms is None:
                return bool(client.touch(name))
            return bool(client.pexpire(name, self._expiry_ms))

    def put(self, key: str, data: bytes) -> None:
        name = self._name(key)
        check_data(data)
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
        with contextlib.suppress(IndexError):  # another thread may take the last client first
            while True:
                idle.pop().connection_pool.disconnect()

    def __repr__(self) -> str:
        return f"RedisStore({self._address!r}, prefix={self._prefix!r})"

    def _name(self, key: str) -> str:
        return self._prefix + entry_name(key)

    def _upload(self, client: Any, name: str, data: bytes) -> None:
        """Build the list `name` from the pieces of `data`."""
        import redis

        sent = 0
        for batch in _split(memoryview(data), _BYTES_PER_ROUND_TRIP):
            pieces = _split(batch, _PIECE_BYTES)
            sent += len(pieces)
            # A writer that died between RPUSH and EXPIRE would leave the key for ever, so the two
            # are one transaction.
            transaction = client.pipeline().rpush(name, *pieces)
            try:
                length, _ = transaction.expire(name, _PARTIAL_EXPIRY_SECONDS).execute()
                if length != sent:
                    raise redis.ResponseError("it evicted an entry that was still being written")
            except redis.ResponseError:
                client.unlink(name)  # give a full server its memory back at once
                raise

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        """Lend a client to one call, and turn redis-py's errors into `OSError`.

        The client goes back to the idle list only if the call succeeds. After a Ctrl-C, a client
        might still hold one of its locks, or give the next call the answer to this one.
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
            # Keep secrets out of the message: redis-py starts it with the failed command and its
            # data, and the server may quote the password.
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
    """Refuse an entry so large that Redis would evict all other keys, even other programs'."""
    import redis

    try:
        memory = client.info("memory")
    except redis.ResponseError:  # this user may not run INFO, so the limit is unknown
        return
    if not (limit := memory.get("maxmemory")):
        return
    room = limit - memory.get("used_memory_startup", 0)
    if memory.get("maxmemory_policy") != "noeviction":
        # Redis holds two copies of an entry while it is replaced or read. That takes two thirds of
        # the room, and the last third is left for the other keys.
        room //= 3
    if size > room:
        raise redis.ResponseError(
            f"an entry of {size:,} bytes is past the {max(room, 0):,} that its maxmemory of "
            f"{limit:,} allows for one; raise maxmemory"
        )


def _split(data: memoryview, size: int) -> list[memoryview]:
    """Pieces of at most `size` bytes. Empty data gives one piece, since Redis has no empty list."""
    return [data[start : start + size] for start in range(0, max(len(data), 1), size)]


def _check_seconds(name: str, seconds: float) -> None:
    if not isinstance(seconds, int | float) or isinstance(seconds, bool):
        raise TypeError(f"{name} must be a number of seconds, not {type(seconds).__name__}")
    if not 0 < seconds <= _MAX_SECONDS:
        raise ValueError(f"{name} must be above 0 and at most {_MAX_SECONDS:,} s, not {seconds}")
