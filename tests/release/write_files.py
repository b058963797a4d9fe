"""Writes all that users can store into a folder, as base64. Run it once, with a release."""

import base64
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pyllama
from pyllama import Engine, Image, Model, Sampling, Session
from pyllama.stores import DirectoryStore, RedisStore
from pyllama.testing import write_tiny_model
from tests.models import write_model
from tests.pictures import picture, write_vision_pair
from tests.redis_server import RedisServer

PROMPT = [281, 72, 105]
LONG_PROMPT = [281, *range(65, 85)]  # long enough for a recurrent model to take a checkpoint
CONVERSATION = "Zoë's chat"
SAMPLING = {"temperature": 0.5, "seed": 7, "logit_bias": {65: 2.0}, "logprobs": 2}
# The chat is short, because its file holds the cache.
CHAT = ["chat", "--threads", "1", "--temperature", "0", "--max-tokens", "2"]


def state_of(model, prompt=PROMPT):
    with Session(model, n_threads=1) as session:
        session.advance(prompt)
        return session.save()


def picture_prompt():
    return [PROMPT, Image(picture(1)), [65]]


def picture_options(paths, folder):
    """The command-line options for a chat with a vision model. The last two give a picture."""
    import PIL.Image

    PIL.Image.fromarray(picture(1)).save(folder / "picture.png")
    options = ["--model", paths[0], "--mmproj", paths[1], "--image", folder / "picture.png"]
    return list(map(str, options))


def saved_chat(options, file):
    command = [sys.executable, "-m", "pyllama", *CHAT, *options, "--save", file]
    subprocess.run(command, input=b"Hi\n", check=True)
    return file.read_bytes()


def converse(model, store):
    with Engine(model, 256, store=store, n_threads=1) as engine:
        return engine.submit(PROMPT, 3, Sampling(**SAMPLING), conversation=CONVERSATION).result()


def files(scratch):
    import redis

    with Model(write_model(scratch / "recurrent.gguf", "recurrent")) as model:
        yield "state-recurrent", state_of(model).to_bytes()
        yield "state-checkpoints", state_of(model, LONG_PROMPT).to_bytes()
    paths = write_vision_pair(scratch, "idefics3")
    with Model(paths[0], mmproj=paths[1]) as model:
        yield "state-picture", state_of(model, picture_prompt()).to_bytes()
    yield "chat-picture", saved_chat(picture_options(paths, scratch), scratch / "chat-picture")
    with Model(write_tiny_model(scratch / "tiny.gguf")) as model:
        yield "state-plain", state_of(model).to_bytes()
        yield "pickles/State", pickle.dumps(state_of(model))

        yield "chat", saved_chat(["--model", model.path], scratch / "chat")

        converse(model, DirectoryStore(scratch / "store"))
        for file in (scratch / "store").iterdir():
            yield f"directory/{file.name}", file.read_bytes()

        with RedisServer(scratch) as server, redis.Redis.from_url(server.url) as client:
            converse(model, RedisStore(server.url))
            for key in client.scan_iter():
                for index, piece in enumerate(client.lrange(key, 0, -1)):
                    yield f"redis/{key.decode().replace(':', '/')}/{index}", piece


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in files(Path(scratch)):
            path = Path(sys.argv[1], f"{name}.base64")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(base64.encodebytes(data))
    Path(sys.argv[1], "llama-cpp-version.txt").write_text(pyllama.raw.build.version + "\n")
