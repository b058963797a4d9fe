"""What needs no oracle. `test_peer.py` holds the texts and the dicts to llama-cpp-python's."""

import inspect
import json
import pickle
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from pyllama import Adapter, Model, Session
from pyllama.core.model import footprint
from pyllama.llama_cpp import (
    LLAMA_POOLING_TYPE_RANK,
    BaseLlamaCache,
    Llama,
    LlamaDiskCache,
    LlamaDraftModel,
    LlamaGrammar,
    LogitsProcessorList,
    MinTokensLogitsProcessor,
)
from pyllama.llama_cpp.llama_grammar import JSON_GBNF, json_schema_to_gbnf
from pyllama.llama_cpp.runtime import runtime_of
from tests.components import converted
from tests.llama_cpp.programs import text
from tests.models import write_lora, write_model

LETTERS = LlamaGrammar.from_string("root ::= [a-z]{400}")


def test_the_defaults_are_sixteen_tokens_and_a_run_that_repeats(tiny_paths):
    def run():
        llm = Llama(tiny_paths["plain"], n_threads=1)
        return [llm("a", grammar=LETTERS) for _ in range(2)]

    first, second = run(), run()
    assert first[0]["usage"]["completion_tokens"] == 16
    assert text(first[0]) == text(second[0]) != text(first[1]) == text(second[1])


def test_minus_one_is_a_random_seed(llm):
    assert len({text(llm("a", seed=-1, temperature=5, grammar=LETTERS)) for _ in range(2)}) == 2


def test_n_ctx_limits_each_request(llm):
    whole = llm([97] * 250, max_tokens=None, grammar=LETTERS)
    assert (whole["usage"]["total_tokens"], whole["choices"][0]["finish_reason"]) == (256, "length")
    with pytest.raises(ValueError, match=r"Requested tokens \(256\) exceed context window of 256"):
        llm([97] * 256)


def test_n_ctx_passes_the_trained_length_only_with_scaling(tmp_path):
    path = write_model(tmp_path / "short.gguf", metadata={"{arch}.context_length": 256})
    for scale in (0, 1.0):
        with pytest.warns(UserWarning, match="n_ctx=512 is lowered to 256.*RoPE") as caught:
            assert Llama(path, n_ctx=512, rope_freq_scale=scale).n_ctx() == 256
        assert caught[0].filename == __file__
    assert Llama(path, n_ctx=512, rope_freq_scale=0.5).n_ctx() == 512
    assert Llama(path).n_ctx() == 256  # the caller did not ask for the default, so is not warned


def test_a_prompt_spells_control_tokens_and_a_message_does_not(llm):
    [end] = llm.tokenize(b"<|im_end|>", add_bos=False, special=True)
    llm("<|im_end|>" * 3, max_tokens=1)
    assert llm.input_ids.tolist().count(end) == 3
    llm.create_chat_completion([{"role": "user", "content": "<|im_end|>" * 3}], max_tokens=1)
    assert llm.input_ids.tolist().count(end) == 1


def test_a_stream_joins_to_the_whole(llm):
    options = {"grammar": LETTERS, "seed": 1, "max_tokens": 30}
    stop = text(llm("a", **options))[20:24]
    whole, chunks = (
        llm("a", stop=stop, **options),
        list(llm("a", stop=stop, stream=True, **options)),
    )
    assert "".join(map(text, chunks)) == text(whole) and 0 < len(text(whole)) <= 20
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks[-2:]] == [None, "stop"]


def test_half_a_character_at_the_end_is_left_out(llm):
    options = {"grammar": LlamaGrammar.from_string('root ::= "x" "\\u4e2d"+'), "max_tokens": 5}
    chunks = llm("a", stream=True, **options)
    assert text(llm("a", **options)) == "".join(map(text, chunks)) == "x\u4e2d"


def test_criteria_see_the_logits_and_release_what_a_stop_string_held_back(llm):
    options = {"grammar": LlamaGrammar.from_string('root ::= "xyzxyz"'), "stop": "xyq"}
    seen = []

    def after_two(input_ids, logits):
        seen.append(logits.copy())
        return len(input_ids) == 3

    chunks = list(llm([97], stopping_criteria=after_two, stream=True, **options))
    assert ("".join(map(text, chunks)), chunks[-1]["choices"][0]["finish_reason"]) == ("xy", "stop")
    np.testing.assert_allclose(seen, llm.scores, atol=0.01)


def test_criteria_end_a_request_as_any_other_ends(llm):
    engine, prompt = runtime_of(llm).engine(), [113] * 50
    failed = engine.stats().failed
    answer = llm(prompt, stopping_criteria=lambda input_ids, _: len(input_ids) == 52, seed=1)
    assert answer["usage"]["completion_tokens"] == 2
    assert (engine.stats().failed, engine.save(prompt).tokens) == (failed, prompt)


def test_the_file_is_read_unless_it_is_too_large_or_mapping_is_asked_for(tmp_path, monkeypatch):
    path = write_model(tmp_path / "model.gguf")

    def is_mapped(**arguments):
        with closing(Llama(path, **arguments)):
            return str(path) in Path("/proc/self/maps").read_text()

    assert (is_mapped(), is_mapped(use_mmap=True)) == (False, True)
    little = footprint.host()._replace(free=path.stat().st_size // 2)
    monkeypatch.setattr(footprint, "host", lambda: little)
    assert is_mapped()
    with pytest.raises(ValueError, match="its weights need"):
        is_mapped(use_mmap=False)


def test_a_processors_error_reaches_the_caller(llm):
    with pytest.raises(ZeroDivisionError):
        llm("a", logits_processor=LogitsProcessorList([lambda *_: 1 / 0]))
    bias, processors = {llm.token_eos(): 100}, [MinTokensLogitsProcessor(3, llm.token_eos())]
    answer = llm("a", logit_bias=bias, logits_processor=processors, temperature=0)
    assert answer["usage"]["completion_tokens"] == 3


def test_an_echoed_prompt_is_scored_by_the_logits_before_each_token(llm):
    table = llm([97, 98, 99], max_tokens=1, echo=True, logprobs=1)["choices"][0]["logprobs"]
    expected = llm.logits_to_logprobs(llm.scores)[[0, 1], [98, 99]]
    assert (table["tokens"][:3], table["text_offset"][:3]) == (["a", "b", "c"], [0, 1, 2])
    assert table["token_logprobs"][:3] == [None, *(pytest.approx(p, abs=0.01) for p in expected)]


@pytest.mark.parametrize("suffix_first", [False, True])
def test_a_suffix_asks_for_the_text_between(tmp_path, suffix_first):
    marks = {
        f"tokenizer.ggml.fim_{name}_token_id": n for n, name in enumerate(["pre", "suf", "mid"], 1)
    }
    llm = Llama(write_model(tmp_path / "fim.gguf", metadata=marks), spm_infill=suffix_first)
    llm("a", "b", 1)
    assert llm.input_ids[-5:].tolist() == ([2, 98, 1, 97, 3] if suffix_first else [1, 97, 2, 98, 3])


def test_a_suffix_needs_a_model_that_fills_in(f16_path):
    with pytest.raises(ValueError, match="suffix cannot be used"):
        Llama(f16_path, vocab_only=True)("a", suffix="b")


def test_json_grammars(llm):
    schema = json.dumps({"enum": ["yes", "no"]})
    assert text(llm("a", grammar=LlamaGrammar.from_json_schema(schema))) in ('"yes"', '"no"')
    closing = dict.fromkeys(b'"}', 8) | dict.fromkeys(b"]", 4)
    grammar = LlamaGrammar.from_string(JSON_GBNF)
    answer = llm("a", grammar=grammar, max_tokens=None, logit_bias=closing, seed=1)
    assert isinstance(json.loads(text(answer)), dict)


def test_a_schemas_objects_are_closed_unless_their_keys_add_up(llm):
    def keys(schema):
        grammar = LlamaGrammar.from_string(json_schema_to_gbnf(json.dumps(schema)))
        answer = llm("a", max_tokens=40, grammar=grammar, logit_bias={ord(","): 100})
        return list(json.loads(text(answer)))

    x, y = ({"type": "object", "properties": {k: {"const": 1}}, "required": [k]} for k in "xy")
    assert keys({"$ref": "#/$defs/x", "$defs": {"x": x}}) == ["x"]
    both = LlamaGrammar.from_json_schema(json.dumps({"allOf": [x, y]}))
    assert json.loads(both.json_schema) == {"allOf": [x, y]}


def test_what_forms_and_wrappers_pass(llm):
    answer = llm(prompt="a", stop=[""], max_tokens=4.0, grammar=LETTERS)
    assert answer["usage"]["completion_tokens"] == 4
    assert inspect.signature(Llama).parameters["n_ctx"].default == 512
    assert inspect.signature(llm).parameters["max_tokens"].default == 16


def test_a_lora_and_a_pickle_of_it(tiny_paths, tmp_path, llm):
    path = tiny_paths["plain"]
    lora = write_lora(tmp_path / "lora.gguf", path)
    adapted = pickle.loads(pickle.dumps(Llama(path, lora_path=str(lora), lora_scale=2.0)))
    model = Model(path)
    with Session(model, adapters={Adapter(model, lora): 2.0}) as session:
        session.set_context("abc")
        expected = session.complete(8).result().text.replace("\ufffd", "")
    assert text(adapted("abc", None, 8, 0)) == expected != text(llm("abc", None, 8, 0))


def test_a_draft_model_is_asked_and_changes_nothing(tiny_paths, llm):
    class Repeating(LlamaDraftModel):
        calls = 0

        def __call__(self, input_ids, /, **kwargs):
            Repeating.calls += 1
            return input_ids[-2:]

    drafting = Llama(tiny_paths["plain"], draft_model=Repeating(), n_threads=1)
    options = {"temperature": 0, "grammar": LETTERS}
    assert text(drafting("abc", **options)) == text(llm("abc", **options)) and Repeating.calls


def test_a_disk_cache_serves_another_llama(tiny_paths, tmp_path):
    for expected_hits in (0, 1):
        llm = Llama(tiny_paths["plain"], n_threads=1)
        llm.set_cache(LlamaDiskCache(tmp_path))
        llm([97] * 100, max_tokens=1)
        assert runtime_of(llm).engine().stats().store_hits == expected_hits
        llm.close()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda llm: llm("a", grammar='root ::= "a"'), TypeError, "LlamaGrammar.from_string"),
        (lambda llm: llm("a", repeat_penalty=0), ValueError, "repeat_penalty"),
        (lambda llm: llm("a", n=2), TypeError, "'n'"),
        (lambda llm: llm.detokenize([-1]), ValueError, "token id"),
        (lambda llm: llm.set_cache(BaseLlamaCache()), TypeError, "LlamaRAMCache"),
        (lambda llm: llm.embed("a"), RuntimeError, "embedding=True"),
        (lambda llm: llm.ctx, AttributeError, "pyllama.Context"),
        (lambda llm: Llama(llm.model_path, type_k=999), ValueError, "type_k=999"),
        (lambda llm: Llama(llm.model_path, attention_type=1), ValueError, "attention_type"),
        (lambda llm: Llama(__file__), ValueError, "Failed to load model"),
    ],
)
def test_refusals(llm, call, error, words):
    with pytest.raises(error, match=words):
        call(llm)


def test_an_unknown_argument_warns_and_langchains_do_not(tiny_paths):
    Llama(tiny_paths["plain"], n_parts=-1, f16_kv=True, n_batch=8, n_threads=None, seed=-1)
    with pytest.warns(UserWarning, match="no use for temperature") as caught:
        Llama(tiny_paths["plain"], temperature=0)
    assert caught[0].filename == __file__


def test_without_pooling_each_text_gets_its_own_tokens_rows(tiny_paths):
    llm = Llama(tiny_paths["plain"], embedding=True, n_threads=1)
    together, alone = llm.embed(["xyz", "qq"]), llm.embed("qq")
    assert len(together[0]) == len(llm.tokenize(b"xyz"))
    np.testing.assert_allclose(together[1], alone, atol=0.01)
    assert llm.embed([]) == [] and llm("a", grammar=LETTERS)["usage"]["completion_tokens"] == 16


@pytest.mark.real
def test_a_rerankers_embedding_is_its_score():
    path = converted("ms-marco-minilm-l6-v2-f16")
    llm = Llama(path, embedding=True, pooling_type=LLAMA_POOLING_TYPE_RANK)
    scores = llm.embed(["cat [SEP] a cat sits", "cat [SEP] tax"])
    np.testing.assert_allclose(scores, [[-6.04], [-9.27]], atol=0.05)  # llama-cpp-python's


def test_from_pretrained_downloads_the_one_match(tiny_paths, monkeypatch, tmp_path):
    fetched = []

    def download(repo, name, local_dir, cache_dir):
        fetched.append((name, local_dir))
        return tiny_paths["plain"]

    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda _: ["a-q4.gguf", "a-q8.gguf"])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(ValueError, match=r"matches 2; choose from a-q4.gguf, a-q8.gguf"):
        Llama.from_pretrained("a/b", "*.gguf", local_dir=tmp_path)
    assert Llama.from_pretrained("a/b", "*q8*", local_dir=tmp_path, n_ctx=256).n_ctx() == 256
    assert fetched == [("a-q8.gguf", tmp_path)]
