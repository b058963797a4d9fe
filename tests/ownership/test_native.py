"""The same rules on llama.cpp's own objects."""

import contextlib
import copy
import gc
import itertools
import pickle
import sys
import sysconfig

import pytest

import pyllama
from pyllama import Batch, Context, Model, Mutex, Sampler
from pyllama.ownership import live_resources
from pyllama.ownership.bound import OwnerChecked
from pyllama.testing import (
    Actor,
    assert_no_leaks,
    assert_sendable,
    assert_shareable,
    assert_thread_bound,
    pause_in_decode,
)
from tests.ownership.toys import in_forked_child

MAKERS = {
    "Context": lambda model: context(model),
    "Memory": lambda model: context(model).memory,
    "Sampler": Sampler,
}


def context(model):
    return Context(model, n_ctx=256, n_threads=1)


def batch_of(*tokens):
    batch = Batch(len(tokens))
    batch.add(tokens)
    return batch


def step(ctx, sampler):
    """Go on from what the context holds, so that a lost or doubled step changes all after it."""
    ctx.decode(batch_of(ctx.memory.length() % 256))
    ctx.decode(batch_of(sampler.sample(ctx)))


def alone(model, steps):
    ctx, sampler = context(model), Sampler(model)
    for _ in range(steps):
        step(ctx, sampler)
    return ctx.memory.tokens()


def test_every_thread_bound_class_is_tried_below():
    classes = {name: getattr(pyllama, name) for name in pyllama.__all__}
    bound = {
        name for name, c in classes.items() if isinstance(c, type) and issubclass(c, OwnerChecked)
    }
    assert bound == {*MAKERS, "ThreadBound"}


@pytest.mark.parametrize("name", MAKERS)
def test_every_public_method_and_property_raises_from_another_thread(name, tiny_model):
    assert_thread_bound(MAKERS[name](tiny_model))


def test_each_class_is_of_the_kind_that_the_docs_say(tiny_model):
    ctx = context(tiny_model)
    ctx.decode(batch_of(1, 2))
    assert_sendable(ctx)
    assert_sendable(Sampler(tiny_model))
    for shared in (tiny_model, ctx.memory.save(), Mutex(ctx)):
        assert_shareable(shared)
    assert_shareable(pyllama.Sampling(), calls={"temperature": lambda it: it.temperature})


def test_an_argument_that_another_thread_owns_is_refused_too(tiny_model, other_thread):
    ctx, sampler = context(tiny_model), other_thread.do(Sampler, tiny_model)
    with pytest.raises(pyllama.WrongThreadError, match="Sampler"):
        ctx.step(batch_of(1), sampler)
    with pytest.raises(pyllama.WrongThreadError, match="Context"):
        other_thread.do(sampler.sample, ctx)
    assert ctx.memory.tokens() == []


def test_eight_threads_sharing_a_context_lose_no_step(tiny_model):
    mutex = Mutex(context(tiny_model), Sampler(tiny_model))

    def work():
        for _ in range(15):
            with mutex.lock() as (ctx, sampler):
                step(ctx, sampler)

    with contextlib.ExitStack() as stack:
        results = [stack.enter_context(Actor()).start(work) for _ in range(8)]
    assert not any(each.exception() for each in results)
    with mutex.lock() as (ctx, _):
        assert ctx.memory.tokens() == alone(tiny_model, 8 * 15)


@pytest.mark.parametrize("order", list(itertools.permutations(["model", "ctx", "sampler"])))
@pytest.mark.parametrize("closing", [True, False])
def test_lifetime_in_any_order(order, closing, tiny_model_path, collector_off):
    before, held = live_resources(), {"model": Model(tiny_model_path)}
    held |= {"ctx": context(held["model"]), "sampler": Sampler(held["model"])}
    ended = []
    for name in order:
        assert (live_resources() - before)["Model"] == 1
        if "ctx" in held:
            held["ctx"].decode(batch_of(1))
        if "sampler" in held:
            assert held["sampler"].sample_logits([0] * 5 + [1] + [0] * 282) == 5
        if closing:
            held[name].close()
            ended.append(held[name])
        del held[name]
    assert not live_resources() - before


def test_lifetime_in_a_cycle_that_another_thread_collects(tiny_model_path, other_thread):
    with assert_no_leaks(timeout=0):
        model = Model(tiny_model_path)
        cycle = [model, context(model).memory, Sampler(model).send(), Mutex(context(model))]
        cycle.append(cycle)
        del model, cycle
        other_thread.do(gc.collect)


def test_lifetime_while_another_thread_is_inside_a_decode(tiny_model_path, other_thread):
    with Model(tiny_model_path) as model:
        expected = context(model).step(batch_of(1, 2), Sampler(model))
    model = Model(tiny_model_path)
    ctx, sampler = other_thread.do(context, model), other_thread.do(Sampler, model)
    with pause_in_decode() as pause:
        stepping = other_thread.start(ctx.step, batch_of(1, 2), sampler)
        pause.wait()
        model.close()
        for call in (ctx.close, ctx.reclaim, sampler.close, ctx.logits):
            with pytest.raises(pyllama.WrongThreadError):
                call()
    assert stepping.result() == expected


def test_lifetime_past_the_thread_that_made_it(tiny_model):
    with Actor() as maker:
        ctx, sampler = maker.do(context, tiny_model), maker.do(Sampler, tiny_model)
        maker.do(step, ctx, sampler)
    step(ctx.reclaim(), sampler.reclaim())
    assert ctx.memory.tokens() == alone(tiny_model, 2)


def test_ten_thousand_cycles_with_no_collector_leave_no_object(tiny_model_path, collector_off):
    before = live_resources()
    for cycle in range(10_000):
        if cycle % 100 == 0:
            model = Model(tiny_model_path)
        made = [Sampler(model), context(model)] if cycle % 10 == 0 else [Sampler(model)]
        holder = Mutex(*made) if cycle % 3 else made[-1].send()
        assert live_resources()["Sampler"] > before["Sampler"]
    del model, made, holder
    assert live_resources() == before


def test_a_forked_child_needs_contexts_of_its_own(tiny_model):
    ctx, expected = context(tiny_model), alone(tiny_model, 3)

    def child():
        with pytest.raises(pyllama.ForkError):
            ctx.decode(batch_of(1))
        assert alone(tiny_model, 3) == expected

    in_forked_child(child)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_handles_are_not_copied(duplicate, tiny_model):
    for each in (tiny_model, *(make(tiny_model) for make in MAKERS.values())):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(each)


def test_no_dependency_turns_the_gil_on(tiny_model):
    import click  # noqa: F401

    assert tiny_model.chat_prompt([{"role": "user", "content": "Hello"}])  # through Jinja
    gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    assert gil != bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
