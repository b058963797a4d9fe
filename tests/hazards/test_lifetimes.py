"""Hazards of lifetimes, threads and processes."""

import gc
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyllama import Adapter, ClosedError, Sampler, Sampling, WrongThreadError
from pyllama.raw import lib
from tests.core.support import (
    assert_close,
    assert_continues,
    context,
    feed,
    fresh,
    gap,
    holding,
    noise,
    on_thread,
    run_python,
)
from tests.models import write_lora

TEXT = noise(20)


@pytest.fixture
def lora(tiny_paths, tmp_path):
    return write_lora(tmp_path / "lora.gguf", tiny_paths["plain"])


def test_contexts_and_samplers_outlive_a_closed_model(each_kind):
    """Once the model is freed, its contexts, vocabulary and grammars crash."""
    ctx, sampler = holding(each_kind, TEXT), Sampler(each_kind, Sampling(grammar='root ::= "x"'))
    each_kind.close()
    with pytest.raises(ClosedError):
        each_kind.tokenize("a")
    assert sampler.sample(ctx) == ord("x")
    assert_continues(ctx, TEXT)


def test_closing_twice_is_harmless_and_use_after_closing_raises(plain):
    """llama.cpp crashes."""
    ctx, sampler = holding(plain, TEXT), Sampler(plain)
    memory = ctx.memory
    for each in (ctx, ctx, sampler, sampler, plain, plain):
        each.close()
    for use in (memory.length, ctx.logits, sampler.reset, lambda: context(plain)):
        with pytest.raises(ClosedError):
            use()


def test_samplers_share_no_stage(plain):
    """A stage that is freed, or is in two chains, crashes when a chain is freed."""
    sampler = Sampler(plain, Sampling(grammar='root ::= "xy"', repeat_penalty=2))
    sampler.accept(ord("x"))
    clone = sampler.clone()
    sampler.close()
    assert clone.sample(holding(plain, TEXT)) == ord("y")


def test_an_adapter_may_be_closed_in_use_or_after_its_model(plain, lora):
    """llama.cpp crashes."""
    adapter, spare = Adapter(plain, lora), Adapter(plain, lora)
    expected = fresh(plain, TEXT, adapters=[adapter])
    with context(plain, adapters=[adapter]) as ctx:
        adapter.close()
        plain.close()
        assert_close(feed(ctx, TEXT), expected)
    spare.close()


def test_changing_adapters_computes_the_cache_again(plain, tiny_of, lora):
    """The old cache is used on; another model's adapter is applied, or aborts."""
    adapter, ctx = Adapter(plain, lora), holding(plain, TEXT)
    with pytest.raises(ValueError, match="another model"):
        ctx.set_adapters([Adapter(tiny_of(), lora)])
    ctx.set_adapters([adapter])
    assert_continues(ctx, TEXT, adapters=[adapter])
    assert gap(ctx.logits(), fresh(plain, [*TEXT, 7])) > 0.1
    ctx.set_adapters([])
    assert_continues(ctx, [*TEXT, 7])


def test_contexts_move_and_run_side_by_side(each_kind):
    """This works, and has to stay allowed."""
    parcels = [holding(each_kind, TEXT).send() for _ in range(4)]
    together = threading.Barrier(4)

    def go_on(parcel):
        together.wait()
        return feed(parcel.receive(), noise(200))

    with ThreadPoolExecutor(4) as pool:
        for logits in pool.map(go_on, parcels):
            assert_close(logits, fresh(each_kind, TEXT + noise(200)))


def test_a_second_thread_in_a_context_is_refused(each_kind):
    """llama.cpp aborts, crashes or answers wrongly, as does a free during a decode."""
    ctx = holding(each_kind, TEXT)
    for use in (lambda: feed(ctx, [1]), ctx.close, ctx.memory.clear):
        with pytest.raises(WrongThreadError):
            on_thread(use)
    assert_continues(ctx, TEXT)


def test_a_forked_child_decodes_in_new_contexts_only(tiny_paths):
    """Under GNU OpenMP the child hangs, even with a new model and context."""
    script = """
        import os, signal, sys, warnings
        import pyllama
        from tests.core.support import *

        warnings.simplefilter("ignore", DeprecationWarning)
        model = pyllama.Model(sys.argv[1])
        ctx = holding(model, noise(50), n_threads=2)
        expected = ctx.logits()
        if not os.fork():
            signal.alarm(60)
            try:
                feed(ctx, [1])
            except pyllama.ForkError:
                print("refused")
            for each in (model, pyllama.Model(sys.argv[1])):
                assert_close(fresh(each, noise(50), n_threads=2), expected)
            sys.exit()
        print(os.wait()[1])
        assert_continues(ctx, noise(50))
    """
    assert run_python(script, tiny_paths["plain"]) == (0, "refused\n0\n", "")


def test_the_log_has_whole_lines_from_every_thread(tiny_of, caplog):
    """One global callback gets pieces of lines, from all threads at once."""
    gc.collect()
    lib.llama_time_us()  # delivers what earlier frees left
    caplog.set_level(logging.DEBUG, "pyllama")
    tiny_of()
    lib.llama_time_us()
    alone = caplog.messages
    caplog.clear()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: tiny_of(), range(8)))
    lib.llama_time_us()
    assert len(alone) > 20
    assert not any("\n" in line for line in alone)
    found, wanted = (
        sorted(line.partition("/proc/")[0] for line in lines)  # each load has its own descriptor
        for lines in (caplog.messages, alone * 8)
    )
    assert found == wanted
