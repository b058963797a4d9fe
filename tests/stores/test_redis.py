import math
import random
import signal
import subprocess
import traceback

import pytest

from pyllama.stores import RedisStore
from tests.components import require_module, require_program
from tests.redis_server import RedisServer
from tests.stores.layout import STORED_NAMES

redis = require_module("redis")

MB = 2**20
PASSWORD = "hunter2"


@pytest.fixture
def admin(redis_server):
    with redis.Redis.from_url(redis_server.url) as client:
        yield client


def report(caught):
    return "".join(traceback.format_exception(caught.value))


def test_the_stored_layout(redis_server, admin):
    store = RedisStore(redis_server.url)
    for key, name in STORED_NAMES.items():
        admin.rpush(f"pyllama:{name}", b"in ", b"", b"pieces")
        assert store.get(key) == b"in pieces"
        store.put(key, b"new")
        assert admin.lrange(f"pyllama:{name}", 0, -1) == [b"new"]
    assert admin.dbsize() == len(STORED_NAMES)


def test_prefixes_keep_stores_apart(redis_server):
    first, second = (RedisStore(redis_server.url, prefix=prefix) for prefix in ("a", "ab"))
    first.put("bc", b"first")
    assert (second.get("c"), second.get("bc")) == (None, None)


def test_each_put_sets_the_expiry(redis_server, admin):
    name = f"pyllama:{STORED_NAMES['abc']}"
    for options, seconds in [({}, 86_400), ({"expiry": 5000.5}, 5000), ({"expiry": None}, -1)]:
        RedisStore(redis_server.url, **options).put("abc", b"data")
        assert seconds - 600 < admin.ttl(name) <= seconds + 1
    assert admin.ttl(name) == -1


def test_touch_renews_the_expiry(redis_server, admin):
    RedisStore(redis_server.url, expiry=1000).put("abc", b"data")
    assert RedisStore(redis_server.url, expiry=None).touch("abc")
    assert RedisStore(redis_server.url).touch("abc")
    assert admin.ttl(f"pyllama:{STORED_NAMES['abc']}") > 80_000


def test_a_value_past_the_servers_limit(redis_server, admin):
    admin.config_set("proto-max-bulk-len", MB)
    data = random.Random(0).randbytes(17 * MB + 1)
    store = RedisStore(redis_server.url, timeout=60)
    store.put("key", data)
    assert store.get("key") == data
    assert admin.dbsize() == 1


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-lru", "noeviction"])
def test_an_entry_too_large_for_the_server_evicts_nothing(redis_server, admin, policy):
    admin.config_set("maxmemory-policy", policy)
    admin.config_set("maxmemory", 16 * MB)
    admin.set("another program's", b"value", ex=600)
    store = RedisStore(redis_server.url, timeout=60)
    store.put("small", b"old")
    with pytest.raises(OSError, match="raise maxmemory"):
        store.put("large", bytes(20 * MB))
    for _ in range(2):  # nor does one that is just small enough, while it is read or replaced
        store.put("large", bytes(5 * MB))
        assert len(store.get("large")) == 5 * MB
    assert (store.get("small"), admin.dbsize(), admin.info()["evicted_keys"]) == (b"old", 3, 0)


@pytest.mark.parametrize("policy", ["noeviction", "volatile-ttl"])
def test_a_full_server_never_keeps_part_of_a_value(redis_server, admin, policy):
    admin.execute_command("ACL", "SETUSER", "default", "-info")  # so the limit is found by trying
    store = RedisStore(redis_server.url, expiry=None, timeout=60)
    store.put("key", b"old")
    admin.config_set("maxmemory-policy", policy)
    admin.config_set("maxmemory", 28 * MB)
    with pytest.raises(OSError, match=r"maxmemory|evicted") as caught:
        store.put("key", b"private!" * 5 * MB)
    assert "private!private!" not in report(caught)
    assert store.get("key") == b"old"
    assert admin.dbsize() == 1


def test_it_raises_while_redis_is_down_and_then_recovers(redis_server):
    redis_server.kill()
    store = RedisStore(redis_server.url)
    for call in (store.get, store.delete, lambda key: store.put(key, b"data")):
        with pytest.raises(ConnectionError, match=redis_server.url):
            call("key")
    for _ in range(2):  # the second time, it holds a connection to the dead server
        redis_server.start()
        store.put("key", b"data")
        assert store.get("key") == b"data"
        redis_server.kill()


def test_a_late_answer_is_a_timeout_and_never_reaches_the_next_call(redis_server):
    store = RedisStore(redis_server.url, timeout=0.5)
    store.put("a", b"first")
    store.put("b", b"second")
    redis_server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(TimeoutError):
        store.get("a")
    redis_server.process.send_signal(signal.SIGCONT)
    assert store.get("b") == b"second"


def test_a_foreign_value_is_an_error_that_a_put_repairs(redis_server, admin):
    admin.set(f"pyllama:{STORED_NAMES['abc']}", b"rubbish")
    store = RedisStore(redis_server.url)
    with pytest.raises(OSError, match="WRONGTYPE"):
        store.get("abc")
    store.put("abc", b"data")
    assert store.get("abc") == b"data"


def test_close_drops_the_connection(redis_server, admin):
    store = RedisStore(redis_server.url)
    store.put("key", b"data")
    before = admin.info()["total_connections_received"]
    store.close()
    assert store.get("key") == b"data"
    assert admin.info()["total_connections_received"] == before + 1


def test_a_password_is_used(tmp_path):
    with RedisServer(tmp_path, "--requirepass", "a/b@c") as server:
        assert RedisStore(server.url.replace("//", "//:a%2Fb%40c@")).get("key") is None
        with pytest.raises(ConnectionError, match=r"(?i)auth"):
            RedisStore(server.url).get("key")


@pytest.mark.parametrize("name", ["IP:127.0.0.1", "DNS:other.invalid"])
def test_tls_takes_only_a_certificate_for_the_host(tmp_path, name):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = [require_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    command += ["-keyout", key, "-out", certificate, "-subj", "/CN=test"]
    subprocess.run([*command, "-addext", f"subjectAltName={name}"], check=True, capture_output=True)
    options = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with RedisServer(tmp_path, *options, tls=True) as server:
        trusting = f"{server.url}?ssl_ca_certs={certificate}"
        if name.startswith("IP"):
            assert RedisStore(trusting).get("key") is None
        else:
            with pytest.raises(ConnectionError, match="mismatch"):
                RedisStore(trusting).get("key")
        with pytest.raises(ConnectionError, match="certificate verify failed"):
            RedisStore(server.url).get("key")
        for unchecked in (f"{trusting}&ssl_check_hostname=no", f"{server.url}?ssl_cert_reqs=none"):
            assert RedisStore(unchecked).get("key") is None


@pytest.mark.parametrize(
    "options", ["decode_responses=True", "protocol=3", "socket_timeout=9&client_name=a&db=1"]
)
def test_options_in_the_url_work(redis_server, options):
    store = RedisStore(f"{redis_server.url}?{options}")
    store.put("key", b"\xff data")
    assert store.get("key") == b"\xff data"


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("redis://127.0.0.1?timeout=5", "arguments of RedisStore"),
        ("redis://127.0.0.1?ssl=true", "start it with rediss://"),
        ("redis://127.0.0.1?retry=3", "no option 'retry'"),
        ("unix:///nowhere?socket_keepalive=yes", "no option 'socket_keepalive'"),
        ("rediss://127.0.0.1?ssl_cert_reqs=maybe", "maybe"),
    ],
)
def test_a_wrong_option_in_the_url_is_refused_at_once(url, words):
    with pytest.raises(ValueError, match=words):
        RedisStore(url)


def test_a_password_is_never_shown(tmp_path):
    # Without AUTH, the server quotes the arguments of the command that it does not know.
    with RedisServer(tmp_path, "--rename-command", "AUTH", "") as server:
        for url in (
            server.url.replace("//", f"//:{PASSWORD}@"),
            f"{server.url}?password={PASSWORD}",
        ):
            store = RedisStore(url)
            with pytest.raises(OSError, match="unknown command") as caught:
                store.get("key")
            assert PASSWORD not in report(caught) + repr(store)
            assert server.url in repr(store)


@pytest.mark.parametrize(
    "url",
    [
        f"http://:{PASSWORD}@127.0.0.1",
        f"redis://:{PASSWORD}/x@127.0.0.1",
        f"redis://:1/{PASSWORD}@127.0.0.1",
        f"redis://127.0.0.1:{PASSWORD}",
        "",
    ],
)
def test_a_bad_url_is_refused_without_quoting_it(url):
    with pytest.raises(ValueError, match="url must be like") as caught:
        RedisStore(url)
    assert PASSWORD not in report(caught)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("expiry", 0, ValueError),
        ("expiry", math.inf, ValueError),
        ("expiry", "60", TypeError),
        ("timeout", math.nan, ValueError),
        ("timeout", None, TypeError),
        ("prefix", b"p", TypeError),
    ],
)
def test_a_bad_option_is_refused(name, value, error):
    with pytest.raises(error, match=name):
        RedisStore("redis://127.0.0.1", **{name: value})
