"""A store in Redis, which machines may share. docs/stores.md gives the layout."""

import contextlib
import math
import secrets
import urllib.parse
from collections.abc import Iterator
from typing import Any

from pyllama._extras import needs_extra
from pyllama.stores._entries import check_data, entry_name

# Under 1 MB, the lowest that a server's limit on one value can be set.
_PIECE_BYTES = 512 * 1024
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
        self._client = _client(url, timeout)
        self._password: str | None = self._client.get_connection_kwargs().get("password")
        parts = urllib.parse.urlsplit(url)
        self._address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def get(self, key: str) -> bytes | None:
        name = self._name(key)
        with self._errors():
            pieces = self._client.lrange(name, 0, -1)
        return b"".join(pieces) if pieces else None

    def put(self, key: str, data: bytes) -> None:
        name = self._name(key)
        check_data(data)
        # Built under a name of its own and renamed, so that no reader or writer meets half of it.
        partial = f"{self._prefix}partial:{secrets.token_hex(16)}"
        with self._errors():
            self._upload(partial, data)
            transaction = self._client.pipeline().rename(partial, name)
            if self._expiry_ms is None:
                transaction.persist(name)
            else:
                transaction.pexpire(name, self._expiry_ms)
            transaction.execute()

    def delete(self, key: str) -> None:
        name = self._name(key)
        with self._errors():
            self._client.unlink(name)

    def close(self) -> None:
        """Close the connections that are idle. A later call connects again."""
        self._client.connection_pool.disconnect(inuse_connections=False)

    def __repr__(self) -> str:
        return f"RedisStore({self._address!r}, prefix={self._prefix!r})"

    def _name(self, key: str) -> str:
        return self._prefix + entry_name(key)

    def _upload(self, name: str, data: bytes) -> None:
        import redis

        sent = 0
        for batch in _cut(memoryview(data), _BYTES_PER_ROUND_TRIP):
            pieces = _cut(batch, _PIECE_BYTES)
            sent += len(pieces)
            # One transaction, or a writer that died in between would leave the key for ever.
            transaction = self._client.pipeline().rpush(name, *pieces)
            try:
                held, _ = transaction.expire(name, _PARTIAL_EXPIRY_SECONDS).execute()
                if held != sent:
                    raise redis.ResponseError("it evicted an entry that was still being written")
            except redis.ResponseError:
                self._client.unlink(name)  # a full server should not stay full of our half
                raise

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        import redis

        try:
            yield
        except redis.RedisError as error:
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


def _client(url: str, timeout: float) -> Any:  # redis-py's types mix its sync and async clients
    with needs_extra("redis", "RedisStore"):
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

    try:
        parts = urllib.parse.urlsplit(url)
        if "@" in parts.path + parts.query + parts.fragment:
            raise ValueError  # a password cut in two, which would be shown as an address
        return redis.Redis.from_url(
            url,
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            retry=Retry(NoBackoff(), 0),
            max_connections=2**31,  # one for each thread that is in a call
            protocol=2,
        )
    except ValueError:
        # Not chained: the parser's own message may quote the password.
        raise ValueError(
            "url must be like redis://:password@host:6379/0 (or rediss://, or unix:///path), "
            "with any @ / ? # in the password percent-encoded"
        ) from None


def _cut(data: memoryview, size: int) -> list[memoryview]:
    """At least one piece, since Redis has no empty list."""
    return [data[start : start + size] for start in range(0, max(len(data), 1), size)]


def _check_seconds(name: str, seconds: float) -> None:
    if not isinstance(seconds, int | float) or isinstance(seconds, bool):
        raise TypeError(f"{name} must be a number of seconds, not {type(seconds).__name__}")
    if not 0 < seconds <= _MAX_SECONDS:
        raise ValueError(f"{name} must be above 0 and at most {_MAX_SECONDS:,} s, not {seconds}")
