"""The package as `import llama_cpp` gives it, and the API that it may use itself."""

import ast
import ctypes
import importlib
import sys
import types
from pathlib import Path

import pytest

import pyllama.llama_cpp
from pyllama.llama_cpp import Llama, install


@pytest.fixture
def restored_modules():
    assert "llama_cpp" not in sys.modules  # importing the package has patched nothing
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "llama_cpp"]:
        del sys.modules[name]


@pytest.mark.usefixtures("restored_modules")
def test_libraries_get_this_package_and_its_submodules():
    install()
    install()
    import llama_cpp.llama_cpp
    from llama_cpp import ChatCompletionRequestUserMessage, llama_chat_format
    from llama_cpp._utils import suppress_stdout_stderr
    from llama_cpp.llama import Llama as Imported
    from llama_cpp.llama_chat_format import Llava15ChatHandler

    assert llama_cpp is pyllama.llama_cpp and Imported is Llama
    assert Llava15ChatHandler is llama_chat_format.Llava15ChatHandler
    assert ChatCompletionRequestUserMessage(role="user") == {"role": "user"}
    with suppress_stdout_stderr(disable=False):
        exec("from llama_cpp import *; ChatCompletion, LLAMA_POOLING_TYPE_MEAN", {})
    with pytest.raises(AttributeError, match=r"pyllama.checked.lib"):
        _ = llama_cpp.llama_decode


@pytest.mark.usefixtures("restored_modules")
def test_it_does_not_replace_the_real_one_in_use():
    sys.modules["llama_cpp"] = real = types.ModuleType("llama_cpp")
    with pytest.raises(RuntimeError, match="imported already"):
        install()
    assert sys.modules["llama_cpp"] is real and "llama_cpp.llama" not in sys.modules


def test_the_c_functions_are_checked_and_outlive_a_close(tiny_paths):
    package, llm = pyllama.llama_cpp, Llama(tiny_paths["plain"], vocab_only=True)
    vocab, buffer = package.llama_model_get_vocab(llm.model), ctypes.create_string_buffer(4)
    llm.close()
    assert (package.llama_token_to_piece(vocab, 97, buffer, 4, 0, True), buffer.value) == (1, b"a")
    for token, length in ((10**6, 4), (97, 5)):
        with pytest.raises((ValueError, IndexError)):
            package.llama_token_to_piece(vocab, token, buffer, length, 0, True)

    # llguidance calls this one by its address, with the vocabulary's.
    address = ctypes.cast(package.llama_cpp._lib.llama_tokenize, ctypes.c_void_p).value
    pointer, size, flag = ctypes.c_void_p, ctypes.c_int32, ctypes.c_bool
    tokenize = ctypes.CFUNCTYPE(size, pointer, pointer, size, pointer, size, flag, flag)(address)
    tokens = (size * 2)()
    assert (tokenize(vocab, b"xq", 2, tokens, 2, False, False), list(tokens)) == (2, list(b"xq"))


def test_it_uses_only_the_public_api():
    """That is what a package lists in `__all__`. Ruff forbids private attributes."""
    nodes = [
        node
        for path in Path(pyllama.llama_cpp.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
    ]
    used, packages = set(), ("checked", "hub", "raw")
    for node in nodes:
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("pyllama.") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("pyllama"):
            used |= {(node.module, alias.name) for alias in node.names}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in packages:
            used.add((f"pyllama.{node.value.id}", node.attr))
    used = {pair for pair in used if not pair[0].startswith("pyllama.llama_cpp")}
    assert ("pyllama", "Engine") in used
    for module, name in used:
        assert name in (
            dir(pyllama) if module == "pyllama" else importlib.import_module(module).__all__
        )
        assert module.count(".") <= 1
