"""The deployment on a local Ray, with two replicas and a real Redis."""

import asyncio
import contextlib
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import pytest

from pyllama import ContextFullError, Model, NativeError, Session
from pyllama.protocols.retrieval import RERANK_ENDPOINTS
from tests.chatting import user
from tests.components import require_module
from tests.local_ray import local_serve
from tests.redis_server import RedisServer
from tests.server.serving import clients, events
from tests.waiting import eventually

pytestmark = [pytest.mark.ray, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]

N_CTX = 60_000  # the tiny model never stops by itself, and takes minutes to fill this
GREEDY = {"temperature": 0, "max_tokens": 8}
QUICK = {"ray_actor_options": {"num_cpus": 0}, "graceful_shutdown_wait_loop_s": 0.1}


@pytest.fixture(scope="module")
def url():
    with local_serve() as url:
        yield url


@pytest.fixture(scope="module")
def handle(url, long_path, reranker_path, tmp_path_factory):
    from ray import serve

    from pyllama.ray import EngineDeployment, OpenAIDeployment

    with RedisServer(tmp_path_factory.mktemp("redis")) as redis:
        deployment = EngineDeployment.options(num_replicas=2, graceful_shutdown_wait_loop_s=0.1)
        engines = deployment.bind(
            long_path, reranker=reranker_path, redis_url=redis.url, n_ctx=N_CTX
        )
        handle = serve.run(engines)
        ingress = OpenAIDeployment.options(graceful_shutdown_wait_loop_s=0.1).bind(handle)
        serve.run(ingress, name="openai", route_prefix="/openai")
        yield handle


@pytest.fixture(scope="module")
def http(url, handle):
    httpx = require_module("httpx")
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def alone(tiny_paths):
    """What a session continues a prompt with."""
    with Model(tiny_paths["plain"]) as model, Session(model, n_threads=1) as session:

        def continuation(prompt):
            session.set_context(model.chat_prompt(prompt) if isinstance(prompt, list) else prompt)
            return session.complete(GREEDY["max_tokens"]).result().text

        yield continuation


def stats(handle, name):
    return handle.options(session_id=name).stats.remote().result()


def turn(handle, name, prompt):
    ask = handle.options(session_id=name).complete
    return ask.remote(prompt=prompt, conversation=name, **GREEDY).result()


def test_a_handle_completes_and_streams(handle, alone):
    assert handle.complete.remote(prompt="Hello", **GREEDY).result()["text"] == alone("Hello")
    messages = [{"role": "user", "content": "Hello"}]
    *pieces, last = handle.options(stream=True).stream.remote(messages=messages, **GREEDY)
    assert "".join(each["text"] for each in pieces) == last["result"]["text"] == alone(messages)
    assert last["result"]["finish_reason"] == "length"
    assert last["result"]["message"]["role"] == "assistant"


def test_a_handle_raises_the_engines_errors(handle):
    with pytest.raises(TypeError, match="did you mean 'max_tokens'"):
        handle.complete.remote(prompt="Hello", max_token=1).result()
    with pytest.raises(ContextFullError):
        handle.complete.remote(prompt=[1] * N_CTX).result()


def test_a_replica_speaks_openais_api_by_itself(url, handle, alone):
    with clients(url.removesuffix("/")) as server:
        request = {"model": "", "prompt": "é猫🦙", **GREEDY}
        whole = server.openai.completions.create(**request).choices[0].text
        chunks = server.openai.completions.create(**request, stream=True)
        assert "".join(each.choices[0].text for each in chunks) == whole == alone("é猫🦙")


def test_the_key_guards_every_way_in_over_http(http, tiny_paths):
    from ray import serve

    from pyllama.ray import EngineDeployment

    keyed = EngineDeployment.options(**QUICK).bind(
        tiny_paths["plain"], server_params={"api_key": "secret"}
    )
    serve.run(keyed, name="keyed", route_prefix="/keyed")
    request = {"prompt": "a", **GREEDY}
    for path in ("keyed", "keyed/v1/completions"):
        assert http.post(path, json=request).status_code == 401
    key = {"Authorization": "Bearer secret"}
    assert http.post("keyed/v1/completions", json=request, headers=key).status_code == 200
    serve.delete("keyed")


@pytest.mark.parametrize("way", ["handle", "handle stream", "http", "http stream"])
def test_a_caller_that_leaves_cancels_its_request(handle, http, way):
    endless = {"prompt": "Hello", "temperature": 0}
    before = stats(handle, way)

    def wait_until_running():
        eventually(lambda: stats(handle, way)["running"])

    if way.startswith("handle"):
        routed = handle.options(session_id=way, stream=way.endswith("stream"))
        response = (routed.stream if way.endswith("stream") else routed.complete).remote(**endless)
        wait_until_running()
        response.cancel()
    else:
        connection = HTTPConnection("127.0.0.1", http.base_url.port)
        body = json.dumps(endless | {"stream": way.endswith("stream"), "max_tokens": -1})
        headers = {"X-Session-Id": way, "Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", body, headers)
        wait_until_running()
        connection.close()
    eventually(lambda: not stats(handle, way)["running"])
    assert stats(handle, way)["generated_tokens"] - before["generated_tokens"] < N_CTX // 2


def test_one_replica_runs_many_requests_at_once(handle):
    ask = handle.options(session_id="crowd").complete
    responses = [ask.remote(prompt=f"{index}", temperature=0) for index in range(12)]
    eventually(lambda: stats(handle, "crowd")["running"] == 12)
    for response in responses:
        response.cancel()
    eventually(lambda: not stats(handle, "crowd")["running"])


def session_of(key):
    return hashlib.sha256(key.encode()).hexdigest()


def kill(replica):
    import ray

    (actor,) = (a for a in ray.util.list_named_actors(all_namespaces=True) if replica in a["name"])
    ray.kill(ray.get_actor(**actor))


def test_openais_api_keeps_a_conversation_on_its_replica(url, handle, alone):
    with clients(f"{url}openai") as server:
        for key in "abcdef":
            messages = [user(key * 40)]
            request = {"model": "", "messages": messages, "prompt_cache_key": key, **GREEDY}
            before = stats(handle, session_of(key))["finished"]
            whole = server.openai.chat.completions.create(**request).choices[0].message.content
            chunks = server.openai.chat.completions.create(**request, stream=True)
            assert "".join(each.choices[0].delta.content or "" for each in chunks) == whole
            assert whole == alone(messages).lstrip()
            assert stats(handle, session_of(key))["finished"] == before + 2
        assert server.http.get("/health").json() == {"status": "ok"}
        assert server.http.post("/v1/completions", json={"prompt": []}).status_code == 400


def key_for_each_replica(handle):
    keys = {stats(handle, session_of(key))["replica"]: key for key in map(str, range(30))}
    assert len(keys) == 2
    return list(keys.values())


@contextlib.contextmanager
def endless_requests(http, handle):
    """Gives a key for each replica, and a function that sends requests and returns their loads."""
    keys, connections = key_for_each_replica(handle), []

    def loads():
        each = [stats(handle, session_of(key)) for key in keys]
        return [one["running"] + one["queued"] + one["parked"] for one in each]

    def send(key, count=1):
        request = {"prompt": "a", "max_tokens": -1, "temperature": 0, "prompt_cache_key": key}
        body, headers = json.dumps(request), {"Content-Type": "application/json"}
        for _ in range(count):
            connections.append(HTTPConnection("127.0.0.1", http.base_url.port))
            connections[-1].request("POST", "/openai/v1/completions", body, headers)
        return eventually(lambda: sum(now := loads()) == len(connections) and now)

    try:
        yield keys, send
    finally:
        for connection in connections:
            connection.close()
        eventually(lambda: not any(loads()))


def test_one_key_for_everything_spills_over(http, handle):
    with endless_requests(http, handle) as ([key, _], send):
        assert send(key, 4) == [4, 0]
        at_home, spilled = send(key, 36)
        assert at_home >= spilled >= 8
    with endless_requests(http, handle) as (_, send):
        assert send(key) == [1, 0]


def test_keys_keep_their_replicas_while_the_load_is_even(http, handle):
    with endless_requests(http, handle) as ([first, second], send):
        for count in (3, 6, 9, 12):
            assert send(first, 3) == [count, count - 3]
            assert send(second, 3) == [count, count]


def test_requests_with_no_key_go_to_the_least_busy_replica(http, handle):
    with endless_requests(http, handle) as ([key, _], send):
        assert send(key, 4) == [4, 0]
        assert [send(None) for _ in range(3)] == [[4, 1], [4, 2], [4, 3]]


def test_a_deployment_may_make_many_calls_at_once_for_one_request(http, handle):
    from ray import serve

    sessions = [session_of(key) for key in key_for_each_replica(handle)] * 4

    @serve.deployment(**QUICK)
    class FanOut:
        async def __call__(self, request):
            calls = [handle.options(session_id=each).stats.remote() for each in sessions]
            return [each["replica"] for each in await asyncio.gather(*calls)]

    serve.run(FanOut.bind(), name="fan", route_prefix="/fan")
    homes = [stats(handle, each)["replica"] for each in sessions]
    eventually(lambda: http.get("fan").json() == homes)  # a new router's first probes may be late
    serve.delete("fan")


def test_the_other_protocols_work_through_the_ingress(url, http, handle, alone):
    messages = [user("Hello")]
    expected = alone(messages).lstrip()
    with clients(f"{url}openai") as server:
        request = {"model": "", "input": "Hello", "temperature": 0, "max_output_tokens": 8}
        response = server.openai.responses.create(**request)
        *pieces, last = server.openai.responses.create(**request, stream=True)
        text = "".join(each.delta for each in pieces if each.type == "response.output_text.delta")
        assert response.output_text == text == last.response.output_text == expected
        counted = server.openai.responses.input_tokens.count(model="", input="Hello")
        assert counted.input_tokens == response.usage.input_tokens

    anthropic = require_module("anthropic")
    with anthropic.Anthropic(base_url=f"{url}openai", api_key="none", max_retries=0) as client:
        request = {"model": "", "messages": messages}
        greedy = {"max_tokens": 8, "extra_body": {"temperature": 0}}
        with client.messages.stream(**request, **greedy) as stream:
            streamed = stream.get_final_text()
        assert client.messages.create(**request, **greedy).content[0].text == streamed == expected
        assert client.messages.count_tokens(**request).input_tokens == counted.input_tokens
        with pytest.raises(anthropic.BadRequestError) as refusal:
            client.messages.create(model="", messages=[], max_tokens=1)
        assert refusal.value.body["type"] == "error"

    tokens = http.post("openai/tokenize", json={"content": "é猫"}).json()["tokens"]
    assert http.post("openai/detokenize", json={"tokens": tokens}).json()["content"] == "é猫"


def test_the_ingress_has_whatever_routes_a_replica_has(http, handle):
    def ask_both(method, path, **request):
        own, passed_on = (http.request(method, at + path, **request) for at in ("", "openai/"))
        assert passed_on.status_code == own.status_code
        return own, passed_on

    def without(names, response):
        return json.loads(response.text, object_hook=lambda fields: fields | dict.fromkeys(names))

    own, passed_on = ask_both("GET", "v1/models")
    start_times = ["created", "created_at"]  # Each replica has its own.
    assert without(start_times, own) == without(start_times, passed_on)
    assert len(own.json()["data"]) == 2
    for path in RERANK_ENDPOINTS:
        own, passed_on = ask_both("POST", path[1:], json={"query": "q", "documents": ["a", "b"]})
        assert without(["id"], own) == without(["id"], passed_on)
        assert len(own.json()["results"]) == 2
    assert ask_both("GET", "no/such/path")[1].status_code == 404


def test_a_request_has_its_line_in_the_replicas_log(http, handle):
    logs = Path(os.environ["HOME"], "session_latest/logs/serve")  # as `local_serve` has set it
    assert http.post("openai/apply-template", json={"messages": [user("Hi")]}).is_success
    line = "127.0.0.1 POST /apply-template 200"
    eventually(lambda: any(line in each.read_text() for each in logs.glob("replica_*.log")))


def test_the_ingress_passes_on_each_part_of_a_stream_at_once(http, tiny_paths):
    """A keep-alive is a few bytes, and nothing may follow it for a long time."""
    from ray import serve
    from starlette.responses import StreamingResponse

    from pyllama.ray import EngineDeployment, OpenAIDeployment

    @serve.deployment(**QUICK)
    class Hesitant(EngineDeployment.func_or_class):
        def __init__(self, model):
            super().__init__(model)
            self._parts = asyncio.Queue()
            headers = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
            self._app = StreamingResponse(self._stream(), headers=headers)

        async def _stream(self):
            while part := await self._parts.get():
                yield part

        async def say(self, part):
            self._parts.put_nowait(part)

    ingress = OpenAIDeployment.options(**QUICK).bind(Hesitant.bind(tiny_paths["plain"]))
    serve.run(ingress, name="hesitant", route_prefix="/hesitant")
    say = serve.get_deployment_handle("Hesitant", "hesitant").say
    say.remote(b":\n\n").result()
    with http.stream("POST", "hesitant/v1/completions") as response:
        assert response.headers["X-Accel-Buffering"] == "no"
        parts = response.iter_raw()
        assert next(parts) == b":\n\n"
        say.remote(b"data: 1\n\n").result()
        assert next(parts) == b"data: 1\n\n"
        say.remote(b"").result()
        assert list(parts) == []
    serve.delete("hesitant")


@pytest.mark.parametrize("stream", [False, True])
def test_an_openai_client_that_leaves_cancels_its_request(http, handle, stream):
    request = {"prompt": "a", "max_tokens": -1, "temperature": 0, "prompt_cache_key": "k"}
    connection = HTTPConnection("127.0.0.1", http.base_url.port)
    body, headers = json.dumps(request | {"stream": stream}), {"Content-Type": "application/json"}
    connection.request("POST", "/openai/v1/completions", body, headers)
    eventually(lambda: stats(handle, session_of("k"))["running"])
    connection.close()
    eventually(lambda: not stats(handle, session_of("k"))["running"])


def test_a_replica_that_is_killed_in_mid_stream_ends_it_with_an_error(http, handle):
    import ray

    request = {"prompt": "a", "max_tokens": -1, "temperature": 0, "prompt_cache_key": "k"}
    doomed = stats(handle, session_of("k"))["replica"]
    with http.stream("POST", "openai/v1/completions", json=request | {"stream": True}) as response:
        stream = events(response.iter_lines())
        assert next(stream)["choices"]
        kill(doomed)
        assert list(stream)[-1]["error"]["code"] == "replica_lost"
    eventually(lambda: http.post("openai/v1/completions", json=request | GREEDY).is_success)

    def restored():
        with contextlib.suppress(ray.exceptions.RayActorError):  # the router had not heard yet
            return len({stats(handle, f"{index}")["replica"] for index in range(20)}) == 2

    eventually(restored)


def test_a_failure_is_a_500_and_a_full_engine_a_429(http, tiny_with):
    from ray import serve

    from pyllama.ray import EngineDeployment

    deployment = EngineDeployment.options(
        ray_actor_options={"num_cpus": 0}, graceful_shutdown_wait_loop_s=0.1
    )
    path = tiny_with(nan=ord("\a"), metadata={"{arch}.context_length": N_CTX}).path
    small = deployment.bind(path, n_ctx=N_CTX, max_sequences=1, max_queued=0)
    handle = serve.run(small, name="small", route_prefix="/small")
    assert http.post("small/v1/completions", json={"prompt": "\a"}).status_code == 500
    with pytest.raises(NativeError, match="NaN"):
        handle.complete.remote(prompt="\a").result()
    running = handle.complete.remote(prompt="a", temperature=0, logit_bias={7: -100})
    eventually(lambda: handle.stats.remote().result()["running"])
    assert http.post("small/v1/completions", json={"prompt": "a"}).status_code == 429
    running.cancel()
    serve.delete("small")


def test_web_pages_are_refused_by_both_deployments(http):
    request = {"prompt": "a", **GREEDY}
    for path in ("v1/completions", "openai/v1/completions"):
        for headers in ({"Origin": "http://page.example"}, {"Host": "page.example"}):
            assert http.post(path, json=request, headers=headers).status_code == 403
        assert http.post(path, json=request, headers={"Host": "my-service"}).status_code == 200


def test_openais_prompt_is_markup_and_a_handles_is_text(http, handle):
    request = {"prompt": "<|im_start|>", **GREEDY}
    assert http.post("openai/v1/completions", json=request).json()["usage"]["prompt_tokens"] == 2
    assert handle.complete.remote(**request).result()["prompt_tokens"] > 2


def test_the_models_own_sampling_is_the_default(http, tiny_with, alone):
    from ray import serve

    from pyllama.ray import EngineDeployment, OpenAIDeployment

    path = tiny_with(metadata={"general.sampling.temp": 0.0}).path
    engines = EngineDeployment.options(**QUICK).bind(path)
    serve.run(OpenAIDeployment.options(**QUICK).bind(engines), name="own", route_prefix="/own")
    request = {"prompt": "Hello", "max_tokens": GREEDY["max_tokens"]}
    [choice] = http.post("own/v1/completions", json=request).json()["choices"]
    plain = serve.get_deployment_handle("pyllama", "own").complete.remote(**request).result()
    assert choice["text"] == plain["text"] == alone("Hello")
    serve.delete("own")


def test_a_replica_whose_model_fails_every_request_is_replaced(http, tiny_with):
    import ray
    from ray import serve

    from pyllama.ray import EngineDeployment

    deployment = EngineDeployment.options(
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_wait_loop_s=0.1,
        health_check_period_s=0.2,
    )
    handle = serve.run(deployment.bind(tiny_with(nan=True).path), name="ill", route_prefix="/ill")
    first = handle.stats.remote().result()["replica"]
    assert http.post("ill/v1/completions", json={"prompt": "a"}).status_code == 500

    def replaced():
        with contextlib.suppress(ray.exceptions.RayError):  # the router had not heard yet
            return handle.stats.remote().result()["replica"] != first

    eventually(replaced)
    serve.delete("ill")


def test_conversations_stay_on_their_replica_and_outlive_it(handle, http, alone):
    import ray

    homes = {f"user {index}": stats(handle, f"user {index}")["replica"] for index in range(40)}
    assert len(set(homes.values())) == 2
    doomed = homes["user 0"]
    names = [name for name, home in homes.items() if home == doomed][:3]
    histories = {name: f"{name[::-1]} has a story of its own. " * 4 for name in names}

    def wait_for_writes(name, count):
        eventually(lambda: stats(handle, name)["store_writes"] >= count)

    for name in names:
        before = stats(handle, name)
        turn(handle, name, histories[name])
        wait_for_writes(name, before["store_writes"] + 1)
        request = {"prompt": histories[name], "prompt_cache_key": name, **GREEDY}
        http.post("v1/completions", json=request, headers={"X-Session-Id": name}).raise_for_status()
        wait_for_writes(name, before["store_writes"] + 2)
        assert stats(handle, name)["finished"] == before["finished"] + 2

    kill(doomed)

    def moved():
        try:
            return all(stats(handle, name)["replica"] != doomed for name in names)
        except ray.exceptions.RayActorError:  # the router had not heard yet
            return False

    eventually(moved)
    prompts = [histories[name] + "And then?" for name in names]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(turn, [handle] * len(names), names, prompts))
    for result, prompt in zip(results, prompts, strict=True):
        assert result["text"] == alone(prompt)
        assert result["cached_tokens"] >= result["prompt_tokens"] - len(" And then?")


def test_without_ray_the_error_gives_the_install_command():
    code = "import sys; sys.modules['ray'] = None; import pyllama.ray"
    failure = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[ray]"' in failure.stderr
