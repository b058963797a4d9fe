"""A Redis URL as the settings of a connection, checked before anything connects.

redis-py passes every option of a URL to the connection, which it makes only for the first command.
Without this check, a misspelled option would be a `TypeError` from the first `get` or `put`.
"""

import urllib.parse
from typing import Any

# The options that can be written as text. redis-py's other options take Python objects.
_OPTIONS = ["db", "username", "password", "client_name", "lib_name", "lib_version", "protocol"]
_OPTIONS += ["socket_timeout", "socket_connect_timeout", "health_check_interval"]
_OPTIONS += ["max_connections", "retry_on_timeout", "encoding", "decode_responses"]
_TCP_OPTIONS = [*_OPTIONS, "socket_keepalive"]
_TLS_OPTIONS = [*_TCP_OPTIONS, "ssl_cert_reqs", "ssl_check_hostname", "ssl_ca_certs", "ssl_ca_path"]
_TLS_OPTIONS += ["ssl_ca_data", "ssl_certfile", "ssl_keyfile", "ssl_password"]
_TLS_OPTIONS += ["ssl_ciphers", "ssl_min_version"]
_OPTIONS_BY_SCHEME = {"unix": _OPTIONS, "redis": _TCP_OPTIONS, "rediss": _TLS_OPTIONS}


def connection_settings(url: str, timeout: float) -> dict[str, Any]:
    """The arguments for a `redis.ConnectionPool`."""
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    scheme, given = _parse(url)
    settings: dict[str, Any] = {"protocol": 2, "retry": Retry(NoBackoff(), 0)}
    settings |= {"socket_timeout": timeout, "socket_connect_timeout": timeout}
    if scheme == "rediss":  # by default, redis-py 5 accepts a certificate for any host
        settings["ssl_check_hostname"] = given.get("ssl_cert_reqs") != "none"
    # The URL may be shared with a program that wants text, but entries are bytes.
    settings |= given | {"decode_responses": False}
    try:
        redis.ConnectionPool(**settings).make_connection()  # checks them, but does not connect
    except (TypeError, ValueError, redis.RedisError) as error:
        raise ValueError(
            f"redis-py {redis.__version__} refuses the url's options: {error}"
        ) from None
    return settings


def _parse(url: str) -> tuple[str, dict[str, Any]]:
    from redis.connection import parse_url

    try:
        parts = urllib.parse.urlsplit(url)
        if "@" in parts.path + parts.query + parts.fragment:
            # An unescaped / ? or # has split the password. Part of it would be taken for the
            # address, which error messages show.
            raise ValueError
        given: dict[str, Any] = parse_url(url)  # type: ignore[no-untyped-call, unused-ignore]
    except ValueError:
        # Not chained: the parser's own message may quote the password.
        raise ValueError(
            "url must be like redis://:password@host:6379/0?socket_timeout=5 (or rediss://, or "
            "unix:///path), with any @ / ? # in the password percent-encoded"
        ) from None
    known = _OPTIONS_BY_SCHEME[parts.scheme]
    for name in urllib.parse.parse_qs(parts.query):
        if name not in known:
            tls = "; for TLS, start it with rediss://" if name.startswith("ssl") else ""
            raise ValueError(
                f"a {parts.scheme}:// url has no option {name!r:.40}{tls}. It takes "
                f"{', '.join(known)}; expiry, prefix and timeout are arguments of RedisStore"
            )
    return parts.scheme, given
