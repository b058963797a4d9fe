"""The chat templates in llama.cpp's source, and tiny models that have their control tokens."""

import re
from pathlib import Path

import numpy as np
import pytest

from pyllama.chat.render.template import ChatTemplate
from pyllama.core.model.model import native_model
from pyllama.testing.models.gguf_file import gguf_bytes
from pyllama.testing.models.llama import RandomWeights, llama_shape, llama_weights
from pyllama.testing.models.vocabulary import CONTROL, vocabulary_metadata
from tests.components import missing

FOLDER = Path(__file__).parents[2] / ".cache/llama.cpp/models/templates"
_USER_DEFINED = 4
_CANNOT_CHAT = re.compile(r"-tts$|translategemma")
_MARKER = re.compile(
    r"<[|｜][^\s<>'\"{}]+[|｜]>|<\|\"\|>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|\]~!?b[\[\]]|\[e~\["
    r"|\]<\]minimax\[>\[|</?(?:seed:\w+|SPECIAL_\d+|\w+_of_\w+|sep)>"
)
_TAG = re.compile(r"</?(?:\w+[:|])?(?:think|tool_calls?|tool_response|arg_key|arg_value)>")
# Between them, these write calls in most of the ways that there are.
_QUICK_TEMPLATES = {
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "google-gemma-4-31B-it",
    "google-gemma-2-2b-it",
    "openai-gpt-oss-120b",
    "deepseek-ai-DeepSeek-V3.1",
    "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
}


def every_template(but=None):
    """A test's parameters: the names of the templates that can chat. Most are marked as slow."""
    if not FOLDER.is_dir():
        missing("llama.cpp's source is not there; run `make llama-source`")
    names = sorted(path.stem for path in FOLDER.glob("*.jinja"))
    assert _QUICK_TEMPLATES.issubset(names)
    return [
        pytest.param(name, marks=() if name in _QUICK_TEMPLATES else pytest.mark.slow)
        for name in names
        if name != but and not _CANNOT_CHAT.search(name)
    ]


def template_source(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def markers(source, tags=False):
    """What looks like a control token. Tags such as <think> are one in only some models."""
    return sorted({*_MARKER.findall(source), *(_TAG.findall(source) if tags else ())})


def write_model(path, source, control=None, endings=(), user_defined=()):
    """A tiny model with this template, in which `control` (or its markers) are control tokens.

    `user_defined` are tokens that llama.cpp makes of any text that spells them, as Qwen's tags are.
    The first two `endings` end generation, as do the spellings that llama.cpp knows.
    """
    control = markers(source) if control is None else control
    added = [each for each in dict.fromkeys([*control, *endings]) if each not in CONTROL]
    metadata = {
        "general.architecture": "llama",
        **{f"llama.{key}": value for key, value in llama_shape().items()},
        **vocabulary_metadata(),
        "tokenizer.chat_template": source,
    }
    tokens, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    types += types[-1:] * len(added) + [_USER_DEFINED] * len(user_defined)
    added += user_defined
    tokens += added
    for kind, spelling in zip(("eot", "eom"), endings, strict=False):
        metadata[f"tokenizer.ggml.{kind}_token_id"] = tokens.index(spelling)
    weights = llama_weights(RandomWeights(0))
    for name in ("token_embd.weight", "output.weight"):
        weights[name] = np.pad(weights[name], ((0, len(added)), (0, 0)), "edge")
    Path(path).write_bytes(gguf_bytes(metadata, weights))
    return path


def chat_template(model, source=None):
    return ChatTemplate.of(native_model(model), source, with_tools=False)
