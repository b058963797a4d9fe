"""Two threads ask a `PoolManager` for more hosts than it keeps pools for (urllib3's issue 1252).

The second thread's pool evicts the first one's. The manager closes that pool, although the first
thread is about to take a connection from it.
"""

import io
from types import SimpleNamespace

import urllib3
from urllib3.connection import HTTPConnection


class InMemorySocket:
    """Answers any request with an empty 200, so that the scenario needs no network."""

    def makefile(self, mode):
        return io.BytesIO(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    def sendall(self, data): ...

    def settimeout(self, seconds): ...

    def close(self): ...


class InMemoryConnection(HTTPConnection):
    def connect(self):
        self.sock = InMemorySocket()


class InMemoryPool(urllib3.HTTPConnectionPool):
    ConnectionCls = InMemoryConnection


def setup():
    manager = urllib3.PoolManager(num_pools=1)
    manager.pool_classes_by_scheme = {"http": InMemoryPool}
    return SimpleNamespace(manager=manager, statuses={})


def get_a(client):
    client.statuses["a"] = client.manager.request("GET", "http://a.invalid/").status


def get_b(client):
    client.statuses["b"] = client.manager.request("GET", "http://b.invalid/").status


threads = get_a, get_b


def check(client):
    assert client.statuses == {"a": 200, "b": 200}
