"""Keeping web pages from using a server that has no key.

Any page that the user opens can make the browser call 127.0.0.1, in two ways:

- It posts there directly. The browser then names the page's site in `Origin`.
- It points its own name at 127.0.0.1, which is called DNS rebinding. The browser then takes the
  server for the page's own site, and lets the page read the answers, but `Host` has that name.

A page cannot change either header, and a browser sends `Origin` with every POST. Other programs
send none.
"""

import ipaddress
from collections.abc import Sequence
from urllib.parse import SplitResult, urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from pyllama.protocols.errors import ApiError

# No one can register a name under these. They cover Docker's and Kubernetes' own names.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".svc")
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-proto", "x-real-ip")


class WebPageGuard:
    def __init__(self, cors_origins: Sequence[str], allowed_hosts: Sequence[str]) -> None:
        self._origins = set(cors_origins)
        self._names = {_site(f"//{host}").hostname for host in allowed_hosts} - {None}

    def refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host = _site(f"//{headers.get('host', 'localhost')}")
        if not self._allows_host(host, headers, scope):
            return ApiError(
                403,
                f"a server with no API key does not answer to the name {host.netloc!r:.80}; "
                "allow that with --allowed-host (allowed_hosts in Python), or set a key",
                "host_not_allowed",
            )
        if "origin" in headers and not self._allows_origin(headers["origin"], host, headers):
            return ApiError(
                403,
                f"a server with no API key does not answer pages of {headers['origin']!r:.80}; "
                "allow that with --cors-origin (cors_origins in Python), or set a key",
                "origin_not_allowed",
            )
        return None

    def _allows_host(self, host: SplitResult, headers: Headers, scope: Scope) -> bool:
        address, port = scope.get("server") or ("", None)
        if not _is_loopback(address):  # the network reaches it, under names that we cannot know
            return True
        if _is_private(host.hostname) or not self._names.isdisjoint(("*", host.hostname)):
            return True
        # A reverse proxy passes on its public name. A page can forge a proxy's headers, but a
        # browser that connects to us has our own port in `Host`, and it never speaks HTTP/1.0.
        is_forwarded = any(name in headers for name in _PROXY_HEADERS)
        is_nginx_default = scope.get("http_version") == "1.0"
        return is_nginx_default or (is_forwarded and (host.port or 80) != port)

    def _allows_origin(self, origin: str, host: SplitResult, headers: Headers) -> bool:
        if not self._origins.isdisjoint(("*", origin)):
            return True
        page = _site(origin)
        if page.scheme not in ("http", "https"):
            # An installed application or extension has a scheme of its own. "null" has none, and
            # any page can take it as its origin.
            return bool(page.scheme)
        if _is_loopback(page.hostname) or page.hostname in self._names - {"*"}:
            return True
        # What is left is a page of the site that this server is part of. Its name cannot have
        # been rebound if it is private, or if a proxy has shown a certificate for it.
        is_same_site = page.netloc == host.netloc or headers.get("sec-fetch-site") == "same-origin"
        return is_same_site and (page.scheme == "https" or _is_private(page.hostname))


def _site(url: str) -> SplitResult:
    """The parts of a URL, which are empty if it is malformed."""
    try:
        parts = urlsplit(url)
        _ = parts.port  # which is checked only when it is read
    except ValueError:
        return urlsplit("")
    return parts


def _address(name: str | None) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address((name or "").removeprefix("::ffff:"))
    except ValueError:
        return None


def _is_loopback(name: str | None) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost"


def _is_private(name: str | None) -> bool:
    """Whether it is an address, or a name that a stranger's DNS server cannot answer for."""
    if name is None:
        return False
    name = name.removesuffix(".")
    return "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _address(name) is not None
