import os
import shutil

import pytest

import pyllama
from pyllama import ContextFullError, Model, ModelLoadError, Sampler
from pyllama.core.model.quantize import TYPES
from tests.core.support import BOS, END, EOS, N_VOCAB, assert_close, context, fresh, gap, noise
from tests.models import WINDOW, write_model, write_split

TEXT = noise(20)


def test_what_a_model_tells(plain, tiny_of):
    assert (plain.n_vocab, plain.n_embd, plain.n_layer) == (N_VOCAB, 64, 2)
    assert plain.size == 4 * plain.n_params
    assert plain.metadata["general.name"] == "tiny plain"
    assert plain.description.startswith("llama")
    assert (plain.special_tokens.bos, plain.special_tokens.endings) == (BOS, {EOS, END})
    assert (plain.pieces[97], plain.pieces[BOS]) == (b"a", b"")
    assert (plain.is_recurrent, tiny_of("hybrid").is_recurrent) == (False, True)
    assert (plain.sliding_window, tiny_of("sliding").sliding_window) == (0, WINDOW)


def test_prompts(plain):
    assert plain.prompt_tokens("xy") == plain.prompt_tokens(b"xy") == [BOS, 120, 121]
    assert plain.prompt_tokens("xy", first=False) == plain.prompt_tokens((120, 121)) == [120, 121]
    with pytest.raises(ContextFullError, match="3 tokens, and there is room for 2"):
        plain.prompt_tokens("xy", limit=2)
    with pytest.raises(ContextFullError, match="characters, past the limit"):
        plain.prompt_tokens("x" * 10**7, limit=100)
    for bad in (None, 5, [1.5], {1}):
        with pytest.raises(TypeError, match="token ids"):
            plain.prompt_tokens(bad)


def test_text_that_continues_gets_no_space(tiny_with):
    model = tiny_with(sentencepiece=True)
    tokens = model.prompt_tokens("hel") + model.prompt_tokens("lo the", first=False)
    assert model.detokenize(tokens) == "hello the"


def test_fill_in_the_middle(plain, f16):
    prompt = plain.infill_prompt("f(", "<|fim_middle|>)")
    assert prompt.count(plain.special_tokens.fim_mid) == 1
    spelled = "<s><|fim_prefix|>f(<|fim_suffix|><|fim_middle|>)<|fim_middle|>"
    assert plain.detokenize(prompt, special=True) == spelled
    with pytest.raises(ValueError, match="no fill-in-the-middle"):
        f16.infill_prompt("a", "b")


def test_a_vocabulary_alone_tokenizes_and_samples(plain, tiny_of):
    model, chat = tiny_of(vocab_only=True), [{"role": "user", "content": "the é"}]
    assert model.chat_prompt(chat) == plain.chat_prompt(chat)
    assert Sampler(model).sample_logits(range(N_VOCAB)) == N_VOCAB - 1


def test_a_file_with_no_tokenizer(tiny_with):
    model = tiny_with(metadata={"tokenizer.ggml.model": "no_vocab", "{arch}.vocab_size": N_VOCAB})
    for use in (context, Sampler, lambda model: model.tokenize("a")):
        with pytest.raises(ValueError, match=r"no (tokenizer|vocabulary)"):
            use(model)
    assert model.n_layer == 2


def test_progress_rises_to_one_and_can_stop_the_load(tiny_of):
    seen = []
    tiny_of(progress=seen.append)
    assert len(seen) > 2
    assert seen == sorted(seen)
    assert seen[-1] == 1
    for stop_at in (0, 1):
        with pytest.raises(ZeroDivisionError):
            tiny_of(progress=lambda done, stop_at=stop_at: 1 / (done - stop_at))


@pytest.mark.parametrize("name", ["modèle 猫🦙.gguf", os.fsdecode(b"\xff%s.bin")])
def test_any_path_loads(plain, tmp_path, name):
    path = shutil.copy(plain.path, tmp_path / name)
    assert_close(fresh(Model(str(path)), TEXT), fresh(plain, TEXT))


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(ModelLoadError, match="not a file"):
            Model(path)
    with pytest.raises(TypeError):
        Model(None)


def test_a_split_file(plain, tmp_path):
    first, second, last = write_split(write_model(tmp_path / "split.gguf"))
    assert_close(fresh(Model(first), TEXT), fresh(plain, TEXT))

    before = context(Model(first)).fingerprint
    last.write_bytes(last.read_bytes()[:-4] + bytes(4))
    assert context(Model(first)).fingerprint != before
    with pytest.raises(ModelLoadError, match="first split"):
        Model(second)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=second.name):
        Model(first)


@pytest.mark.parametrize("to", TYPES)
def test_quantize(plain, tmp_path, to):
    path = pyllama.quantize(plain.path, tmp_path / "猫.gguf", to, n_threads=2)
    assert list(tmp_path.iterdir()) == [path]
    assert Model(path).size < plain.size * 0.6
    assert gap(fresh(Model(path), TEXT), fresh(plain, TEXT)) < (0.1 if to == "q8_0" else 1)


def test_a_failed_quantize_leaves_the_target_alone(plain, tmp_path):
    path = pyllama.quantize(plain.path, tmp_path / "model.gguf", "q8_0")
    before, loaded = path.read_bytes(), Model(path)
    expected = fresh(loaded, TEXT)
    with pytest.raises(ModelLoadError, match="requantizing"):
        pyllama.quantize(path, path, "q4_0")
    with pytest.raises(ValueError, match="one of f16"):
        pyllama.quantize(path, path, "q9")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)
    pyllama.quantize(path, path, "q4_0", allow_requantize=True)
    assert path.stat().st_size < len(before)
    assert_close(fresh(loaded, TEXT), expected)
