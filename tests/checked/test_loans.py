"""Checked functions on the pointers that safe objects lend, through CFFI and through ctypes."""

import contextlib
import copy
import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import pyllama
from pyllama import ClosedError, MovedError, WrongThreadError, checked, raw
from pyllama.ownership import live_resources
from tests.checked.support import decode, elsewhere, new_chain, new_context
from tests.core.support import N_VOCAB, assert_continues, context, run_python
from tests.models import write_lora

GRAMMAR = b'root ::= "a"+', b"root"
LEVEL = np.zeros(N_VOCAB)


@pytest.fixture
def lib(api):
    return api.lib


@pytest.fixture
def borrow(api):
    """`with borrow(safe) as pointer`, where the pointer is of the back end under test."""

    @contextlib.contextmanager
    def converted(safe):
        with safe.pointer() as pointer:
            name = raw.ffi.typeof(pointer).item.cname.removeprefix("struct ")
            address = int(raw.ffi.cast("uintptr_t", pointer))
            yield ctypes.cast(address, getattr(api.lib, f"{name}_p"))

    return converted if api.null is None else lambda safe: safe.pointer()


@pytest.fixture
def lora_path(tmp_path, tiny_paths):
    return write_lora(tmp_path / "lora.gguf", tiny_paths["plain"])


@pytest.fixture
def safe(tiny_of, lora_path):
    """Only this namespace holds the objects, so that a test can drop them."""
    model = tiny_of()
    objects = SimpleNamespace(
        model=model,
        context=context(model),
        sampler=pyllama.Sampler(model, pyllama.Sampling(0, grammar='root ::= "a"+')),
        adapter=pyllama.Adapter(model, lora_path),
    )
    del model
    yield objects
    vars(objects).clear()


def needs(lib, name):
    if not hasattr(lib, name):
        pytest.skip(f"this llama.cpp has no {name}")
    return getattr(lib, name)


def a_batch(api, ctx):
    batch = needs(api.lib, "llama_batch_ext_init")(ctx)
    return batch, api.lib.llama_batch_ext_clear, api.lib.llama_batch_ext_free


def a_context(api, model):
    return new_context(api.lib, model), lambda ctx: decode(api, ctx, 1), api.lib.llama_free


def a_sampler(api, made):
    return made, api.lib.llama_sampler_reset, api.lib.llama_sampler_free


def a_grammar(api, model):
    vocab = api.lib.llama_model_get_vocab(model)
    return a_sampler(api, api.lib.llama_sampler_init_grammar(vocab, *GRAMMAR))


def a_clone(api, chain):
    return a_sampler(api, api.lib.llama_sampler_clone(chain))


def a_context_on_its_model(api, ctx):
    return a_context(api, api.lib.llama_get_model(ctx))


def a_grammar_on_its_model(api, ctx):
    return a_grammar(api, api.lib.llama_get_model(ctx))


def a_clone_of_a_stage(api, chain):
    return a_clone(api, api.lib.llama_sampler_chain_get(chain, 0))


def a_removed_stage(api, chain):
    return a_sampler(api, api.lib.llama_sampler_chain_remove(chain, 1))


def a_context_with_its_own_model(api):
    model = api.lib.llama_model_load_from_file(api.path, api.lib.llama_model_default_params())
    made = a_context(api, model)
    api.lib.llama_model_free(model)
    return made


def a_context_that_samples_with(api, chain):
    ctx, use, free = a_context_with_its_own_model(api)
    api.lib.llama_set_sampler(ctx, 0, chain)
    return ctx, use, free


def a_context_that_applies(api, adapter):
    ctx, use, free = a_context_with_its_own_model(api)
    api.lib.llama_set_adapters_lora(ctx, api.adapters(adapter), 1, api.floats(1))
    return ctx, use, free


# Each is a function of the lender's pointer, and gives a dependent with how to use and free it.
DEPENDENTS = {
    a_context: "model",
    a_grammar: "model",
    a_batch: "context",
    a_context_on_its_model: "context",
    a_grammar_on_its_model: "context",
    a_clone: "sampler",
    a_clone_of_a_stage: "sampler",
    a_removed_stage: "sampler",
    a_context_that_samples_with: "sampler",
    a_context_that_applies: "adapter",
}


@pytest.fixture(params=DEPENDENTS)
def dependent(request, api, safe, tiny_paths):
    make, name = request.param, DEPENDENTS[request.param]
    with_path = copy.copy(api)
    with_path.path = bytes(tiny_paths["plain"])
    return SimpleNamespace(lender=lambda: getattr(safe, name), make=lambda it: make(with_path, it))


@pytest.mark.parametrize("inside", [True, False], ids=["inside", "after"])
def test_freeing_a_dependent_leaves_the_lender(safe, borrow, dependent, inside):
    before = live_resources()
    with borrow(dependent.lender()) as pointer:
        made, use, free = dependent.make(pointer)
        use(made)
        if inside:
            free(made)
    if not inside:
        use(made)
        free(made)
    assert live_resources() == before
    assert safe.sampler.sample_logits(LEVEL) == ord("a")
    assert_continues(safe.context, [])


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_a_dependent_outlives_its_lender(safe, borrow, dependent, closed):
    with borrow(dependent.lender()) as pointer:
        made, use, free = dependent.make(pointer)
    for name in list(vars(safe)):
        if closed:
            getattr(safe, name).close()
        delattr(safe, name)
    gc.collect()
    assert live_resources()["Model"]
    use(made)
    free(made)


@pytest.mark.parametrize("api", ["cffi"], indirect=True)
def test_the_collector_may_free_a_dependent(safe, dependent):
    before = live_resources()
    with dependent.lender().pointer() as pointer:
        made, _, free = dependent.make(pointer)
    cycle = [checked.ffi.gc(made, free)]
    cycle.append(cycle)
    del made, cycle
    gc.collect()
    assert live_resources() == before


def test_dependents_may_be_left_for_the_exit(tiny_paths, lora_path):
    code = """
        import sys, pyllama
        from pyllama.checked import ffi, lib

        model = pyllama.Model(sys.argv[1])
        sampler = pyllama.Sampler(model, pyllama.Sampling(grammar='root ::= "a"'))
        with sampler.pointer() as chain, model.pointer() as weights:
            clone = ffi.gc(lib.llama_sampler_clone(chain), lib.llama_sampler_free)
            params = lib.llama_context_default_params()
            ctx = ffi.gc(lib.llama_init_from_model(weights, params), lib.llama_free)
            adapter = lib.llama_adapter_lora_init(weights, sys.argv[2].encode())
            adapter = ffi.gc(adapter, lib.llama_adapter_lora_free)
    """
    assert run_python(code, tiny_paths["plain"], lora_path) == (0, "", "")


def test_a_dependent_needs_its_lender_on_the_same_thread_after_the_block_too(api, safe, borrow):
    with borrow(safe.context) as ctx:
        batch, use, free = a_batch(api, ctx)
    parcel = safe.context.send()
    with pytest.raises(MovedError, match="this Context"):
        use(batch)
    parcel.receive()
    use(batch)
    free(batch)


def test_a_clone_and_the_model_of_a_loan_are_not_tied_to_its_thread(api, lib, safe, borrow):
    def use_and_free(parcel, use, free):
        use(received := parcel.receive())
        free(received)

    with borrow(safe.sampler) as chain, borrow(safe.context) as ctx:
        model = lib.llama_get_model(ctx)
        assert elsewhere(lib.llama_vocab_n_tokens, lib.llama_model_get_vocab(model)) == N_VOCAB
        for made, use, free in a_clone(api, chain), a_grammar(api, model), a_context(api, model):
            elsewhere(use_and_free, api.send(made), use, free)
        with pytest.raises(WrongThreadError):
            elsewhere(lib.llama_n_ctx, ctx)
        with pytest.raises(MovedError, match="borrowed"):
            lib.llama_model_free(model)
    with pytest.raises(ClosedError, match="block that has ended"):
        lib.llama_model_n_layer(model)


def test_a_contexts_model_lasts_as_long_as_the_context(lib, safe, borrow):
    with borrow(safe.model) as lent:
        ctx = new_context(lib, lent)
        vocab = lib.llama_model_get_vocab(lib.llama_get_model(ctx))
    assert elsewhere(lib.llama_vocab_n_tokens, vocab) == N_VOCAB
    lib.llama_free(ctx)
    with pytest.raises(ClosedError):
        lib.llama_vocab_n_tokens(vocab)


def test_the_end_of_another_threads_loan_ends_nothing_of_ours(api, lib, safe, borrow):
    with ThreadPoolExecutor(1) as other:
        theirs = contextlib.ExitStack()
        other.submit(theirs.enter_context, safe.model.pointer()).result()
        with borrow(safe.model) as model:
            vocab = lib.llama_model_get_vocab(api.copy(model))
            other.submit(theirs.close).result()
            assert lib.llama_vocab_n_tokens(vocab) == N_VOCAB


def test_a_lent_context_keeps_what_it_is_given(api, lib, safe, borrow, lora_path):
    with borrow(safe.context) as ctx:
        model = lib.llama_get_model(ctx)
        adapter = lib.llama_adapter_lora_init(model, bytes(lora_path))
        assert lib.llama_set_adapters_lora(ctx, api.adapters(adapter), 1, api.floats(1)) == 0
    lib.llama_adapter_lora_free(adapter)
    assert live_resources()["llama_adapter_lora"] == 1
    assert_continues(safe.context, [], adapters=[safe.adapter])
    safe.context.close()
    assert live_resources()["llama_adapter_lora"] == 0


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_a_lent_chain_owns_what_is_added(api, lib, safe, borrow, closed):
    kept, taken_back = lib.llama_sampler_init_greedy(), lib.llama_sampler_init_top_k(1)
    with borrow(safe.sampler) as chain:
        count = lib.llama_sampler_chain_n(chain)
        lib.llama_sampler_chain_add(chain, taken_back)
        lib.llama_sampler_chain_add(chain, new_chain(lib, kept))
    with pytest.raises(MovedError):
        lib.llama_sampler_free(taken_back)
    with borrow(safe.sampler) as chain:
        lib.llama_sampler_chain_remove(chain, count)
    assert safe.sampler.sample_logits(LEVEL) == ord("a")
    if closed:
        safe.sampler.close()
    del safe.sampler
    with pytest.raises(ClosedError):
        lib.llama_sampler_reset(kept)
    lib.llama_sampler_free(taken_back)


def test_pointers_to_stages_outlast_a_removal(lib, safe, borrow):
    with borrow(safe.sampler) as chain:
        first, second = (lib.llama_sampler_chain_get(chain, index) for index in range(2))
        removed = lib.llama_sampler_chain_remove(chain, 1)
        lib.llama_sampler_reset(first)
        lib.llama_sampler_free(second)
        with pytest.raises(ClosedError):
            lib.llama_sampler_reset(removed)
    with pytest.raises(ClosedError, match="block that has ended"):
        lib.llama_sampler_reset(first)
