import gc
import os

import pytest

import pyllama
from pyllama import Batch, BusyError, Context, Feed, Sampler, Sampling, StateError
from pyllama._support.system.machine import usable_cpus
from pyllama.ownership.resource import live_resources
from pyllama.raw import ffi, lib
from tests.core.support import (
    BOS,
    assert_close,
    assert_continues,
    batch_of,
    context,
    feed,
    fresh,
    gap,
    holding,
    noise,
)
from tests.models import write_lora

TEXT = noise(20)


def test_defaults(plain, tiny_with):
    ctx = Context(plain)
    assert (ctx.n_ctx, ctx.n_seq_max, ctx.can_generate) == (4096, 1, True)
    assert ctx.n_threads == usable_cpus() <= len(os.sched_getaffinity(0))
    for trained, expected in ((512, 512), (100_000, 4096)):
        assert Context(tiny_with(metadata={"{arch}.context_length": trained})).n_ctx == expected


def test_an_unknown_parameter_suggests_the_nearest(plain, tiny_of):
    with pytest.raises(TypeError, match="did you mean 'n_threads'"):
        Context(plain, nthreads=1)
    with pytest.raises(TypeError, match="did you mean 'n_gpu_layers'"):
        tiny_of(gpu_layers=1)


def test_a_parameter_works_or_names_the_version_that_lacks_it(plain, tiny_of):
    for struct, name, make in [
        ("llama_context_params", "moe_cache_size", lambda: context(plain, moe_cache_size=0)),
        ("llama_model_params", "lazy_mode", lambda: context(tiny_of(lazy_mode="off"))),
    ]:
        if name in dict(ffi.typeof(f"struct {struct}").fields):
            assert_continues(make(), [])
        else:
            with pytest.raises(ValueError, match=f"{name}.* needs a newer llama.cpp"):
                make()


def test_performance_counts_and_resets(plain):
    ctx = holding(plain, TEXT)
    feed(ctx, [1])
    counted = ctx.performance(reset=True)
    assert (counted.prompt_tokens, counted.generated_tokens) == (20, 1)
    assert ctx.performance() == pyllama.Performance(0, 0, 0, 0)


def test_memory_size_follows_the_tokens(plain):
    sizes = [holding(plain, noise(count), n_ctx=4096).memory.size() for count in (10, 20, 30)]
    assert context(plain).memory.size() == 0 < sizes[1] - sizes[0] == sizes[2] - sizes[1]


def test_shifting_all_positions_changes_no_answer(plain):
    ctx = holding(plain, TEXT)
    ctx.memory.shift(0, 1000)
    assert ctx.memory.length() == 1020
    assert_close(feed(ctx, [7]), fresh(plain, [*TEXT, 7]))
    with pytest.raises(ValueError, match="outside"):
        ctx.memory.shift(0, -2000)
    with pytest.raises(ValueError, match="not known"):
        ctx.memory.save()
    ctx.memory.clear()
    assert_continues(ctx, [])


def test_divided_positions_cannot_be_replayed(plain):
    ctx = holding(plain, TEXT)
    ctx.memory.divide(0, 2)
    assert ctx.memory.length() == 10
    assert gap(feed(ctx, [7]), fresh(plain, [*TEXT, 7])) > 0.05
    ctx.set_adapters([])
    with pytest.raises(StateError, match="remove it"):
        feed(ctx, [7])


def test_an_encoder_decoder_replays_like_any_other(tiny_of):
    edited, straight = context(tiny_of("t5")), context(tiny_of("t5"))
    for ctx in (edited, straight):
        ctx.encode(TEXT)
    assert edited.model.special_tokens.decoder_start == BOS
    feed(edited, [BOS, 1, 2, 3])
    edited.memory.remove(0, 1, 2)
    assert_close(feed(edited, [4]), feed(straight, [BOS, 2, 3, 4]))
    with pytest.raises(ValueError, match="no encoder"):
        edited.memory.save()


def test_pointers_are_borrowed(plain):
    ctx, sampler = holding(plain, TEXT), Sampler(plain)
    with plain.pointer() as model, ctx.pointer() as raw, sampler.pointer() as chain:
        assert lib.llama_get_model(raw) == model
        assert lib.llama_sampler_sample(chain, raw, -1) == ctx.logits().argmax()
        for use in (ctx.close, ctx.send, sampler.close):
            with pytest.raises(BusyError):
                use()
    assert_continues(ctx, TEXT)


def test_the_cache_record_catches_up_after_a_borrow(plain):
    ctx = holding(plain, TEXT)
    with ctx.memory.pointer() as memory:
        lib.llama_memory_seq_rm(memory, 0, 5, -1)
    assert ctx.memory.length() == 5
    with pytest.raises(IndexError, match="edited"):
        ctx.logits()
    assert_close(feed(ctx, [7]), fresh(plain, [*TEXT[:5], 7]))


def test_nothing_waits_for_the_collector(tiny_of, tmp_path):
    def use_everything():
        model = tiny_of()
        adapter = pyllama.Adapter(model, write_lora(tmp_path / "lora.gguf", model.path))
        ctx = holding(model, model.chat_prompt([{"role": "user", "content": "a"}]))
        ctx.set_adapters([adapter])
        ctx.memory.restore(ctx.memory.save())
        stuck = Sampling(grammar='root ::= ""', ignore_eos=True)
        for sampling in (stuck, Sampling(custom=lambda *_: 1 / 0)):
            [drawn] = ctx.generate([Feed([1], 0, Sampler(model, sampling).clone())])
            assert drawn.error
            try:
                ctx.step(batch_of([1]), Sampler(model, sampling))
            except (pyllama.GrammarError, ZeroDivisionError):
                continue
        assert live_resources() - before

    gc.collect()
    before = live_resources()
    gc.disable()
    try:
        use_everything()
        assert not live_resources() - before
    finally:
        gc.enable()


def test_a_fork_keeps_the_logits_of_every_sequence_that_it_leaves_alone(each_kind, unified):
    ctx, batch = context(each_kind, 1024, 4, kv_unified=unified), Batch(30)
    texts = [noise(10, seq) for seq in range(3)]
    ends = [batch.add(text, seq=seq) for seq, text in enumerate(texts)]
    ctx.decode(batch)
    before = ctx.logits(ends[0])
    ctx.memory.copy(0, 0)
    ctx.memory.copy(0, 3, 4)
    ctx.memory.copy(0, 1)
    ctx.memory.remove(2)
    assert (ctx.logits(ends[0]) == before).all()
    for seq in 1, 2:
        with pytest.raises(IndexError, match=f"sequence {seq} was edited"):
            ctx.logits(ends[seq])
    assert_continues(ctx, texts[0], seq=1)
