"""The rules on real models, contexts and samplers."""

import gc

import pytest

import pyllama
from pyllama import BusyError, ClosedError, MovedError, WrongThreadError, checked, raw
from pyllama.ownership import live_resources
from pyllama.testing import assert_no_leaks
from tests.checked.support import decode, elsewhere, new_chain, new_context
from tests.models import write_lora


def test_it_has_the_raw_names_and_answers(api, lib, ctx, tiny_of):
    assert dir(checked.lib) == dir(raw.lib)
    assert decode(api, ctx, 1, 2, 3) == 0
    chain = new_chain(lib, lib.llama_sampler_init_greedy())
    with tiny_of() as tiny, pyllama.Session(tiny, n_threads=1) as session:
        session.advance([1, 2, 3])
        expected = session.complete(max_tokens=1).result().tokens
    assert [lib.llama_sampler_sample(chain, ctx, -1)] == list(expected)
    lib.llama_sampler_free(chain)


def test_a_context_and_its_memory_have_one_owner_and_a_model_has_all(lib, model, ctx):
    memory, vocab = lib.llama_get_memory(ctx), lib.llama_model_get_vocab(lib.llama_get_model(ctx))
    for function, handle in (lib.llama_free, ctx), (lib.llama_memory_can_shift, memory):
        with pytest.raises(WrongThreadError, match=function.__name__):
            elsewhere(function, handle)
    assert elsewhere(lib.llama_vocab_n_tokens, vocab) == lib.llama_vocab_n_tokens(vocab) > 0


def test_a_freed_handle_stays_freed_when_its_address_is_given_out_again(api, lib):
    freed = []
    for _ in range(100):
        sampler = lib.llama_sampler_init_greedy()
        old = [each for each in freed if bytes_of(api, each) == bytes_of(api, sampler)]
        for function in (lib.llama_sampler_reset, lib.llama_sampler_free) if old else ():
            with pytest.raises(ClosedError):
                function(old[0])
        lib.llama_sampler_free(sampler)
        if old:
            return
        freed.append(sampler)
    pytest.fail("malloc never gave an address again")


def bytes_of(api, pointer):
    return bytes(pointer) if api.null is None else int(raw.ffi.cast("uintptr_t", pointer))


def test_a_copy_of_a_pointer_is_checked_and_a_bare_one_is_not(api, lib, model):
    ctx = new_context(lib, model)
    with pytest.raises(WrongThreadError):
        elsewhere(lib.llama_n_ctx, api.copy(ctx))
    assert elsewhere(lib.llama_n_ctx, api.bare(ctx)) == 256
    memory = lib.llama_get_memory(ctx)
    lib.llama_free(api.copy(ctx))
    for function, handle in (lib.llama_n_ctx, api.copy(ctx)), (lib.llama_memory_can_shift, memory):
        with pytest.raises(ClosedError):
            function(handle)


def test_null_is_refused_unless_the_function_allows_it(api, lib):
    with pytest.raises(ValueError, match="llama_n_ctx: ctx is a null llama_context"):
        lib.llama_n_ctx(api.null)
    assert not lib.llama_memory_can_shift(api.null)
    lib.llama_free(api.null)
    missing = lib.llama_model_load_from_file(b"missing.gguf", lib.llama_model_default_params())
    with pytest.raises(ValueError, match="null llama_model"):
        new_context(lib, missing)


def test_the_wrong_type_frees_nothing(lib, model, ctx):
    with pytest.raises(TypeError, match="must be a llama_context"):
        lib.llama_free(model)
    with pytest.raises(TypeError, match="argument"):
        lib.llama_free(ctx, 1)
    assert lib.llama_model_n_layer(model) > 0


def test_freeing_a_model_waits_for_all_that_need_it(api, lib, load):
    before, model = live_resources()["llama_model"], load()
    ctx, vocab = new_context(lib, model), lib.llama_model_get_vocab(model)
    chain = new_chain(lib, lib.llama_sampler_init_grammar(vocab, b'root ::= "a"', b"root"))
    clone = lib.llama_sampler_clone(chain)
    lib.llama_model_free(model)
    with pytest.raises(ClosedError):
        lib.llama_model_free(model)
    assert decode(api, ctx, 1) == 0
    assert lib.llama_model_n_layer(lib.llama_get_model(ctx)) > 0
    lib.llama_free(ctx)
    lib.llama_sampler_free(chain)
    assert live_resources()["llama_model"] == before + 1
    lib.llama_sampler_free(clone)
    assert live_resources()["llama_model"] == before


def test_a_callback_cannot_come_back_in_and_the_model_outlasts_the_call(api, lib, load):
    ctx, errors = new_context(lib, model := load()), []

    @api.abort_callback
    def callback(_):
        for function, handle in (lib.llama_free, ctx), (lib.llama_memory_can_shift, memory):
            try:
                function(handle)
            except BusyError as error:
                errors.append(str(error).partition(":")[0])
        return False

    memory = lib.llama_get_memory(ctx)
    lib.llama_set_abort_callback(ctx, callback, api.null)
    elsewhere(lib.llama_model_free, model)
    assert decode(api, ctx, 1) == 0
    assert errors[:2] == ["llama_free", "llama_memory_can_shift"]
    lib.llama_free(ctx)


def test_a_handle_moves_by_send_and_reclaim(api, lib, ctx):
    parcel = api.send(ctx)
    with pytest.raises(MovedError):
        lib.llama_n_ctx(ctx)
    assert elsewhere(lambda: lib.llama_n_ctx(parcel.receive())) == 256
    with pytest.raises(WrongThreadError):
        lib.llama_n_ctx(ctx)
    assert lib.llama_n_ctx(api.reclaim(ctx)) == 256


def test_a_mutex_lends_a_handle_and_frees_it_on_close(api, lib, model):
    def use():
        with mutex.lock() as mine:
            return decode(api, mine, 1)

    with pyllama.Mutex(ctx := new_context(lib, model)) as mutex:
        assert [elsewhere(use), use()] == [0, 0]
        with pytest.raises(MovedError):
            lib.llama_n_ctx(ctx)
    with pytest.raises(ClosedError):
        lib.llama_n_ctx(ctx)
    with pytest.raises(TypeError, match="llama_model"):
        pyllama.Mutex(model)


def test_a_chain_owns_what_is_added_until_it_is_removed(api, lib):
    first, second = lib.llama_sampler_init_top_k(3), lib.llama_sampler_init_greedy()
    chain, other = new_chain(lib, first, second), new_chain(lib)
    for misuse in (
        lambda: lib.llama_sampler_free(first),
        lambda: lib.llama_sampler_free(lib.llama_sampler_chain_get(chain, 1)),
        lambda: lib.llama_sampler_chain_add(other, first),
        lambda: api.send(first),
    ):
        with pytest.raises(MovedError):
            misuse()
    lib.llama_sampler_chain_add(other, lib.llama_sampler_chain_remove(chain, 0))
    parcel = api.send(chain)
    elsewhere(lambda: lib.llama_sampler_free(parcel.receive()))
    with pytest.raises(ClosedError):
        lib.llama_sampler_reset(second)
    lib.llama_sampler_reset(first)

    clone = lib.llama_sampler_clone(other)
    shown = lib.llama_sampler_chain_get(clone, 0)
    lib.llama_sampler_free(lib.llama_sampler_chain_remove(clone, 0))
    with pytest.raises(ClosedError):
        lib.llama_sampler_reset(shown)
    lib.llama_sampler_free(clone)
    lib.llama_sampler_free(other)


def test_a_context_keeps_its_adapters_and_a_model_frees_the_rest(
    api, lib, load, tmp_path, tiny_paths
):
    ctx, path = (
        new_context(lib, model := load()),
        bytes(write_lora(tmp_path / "lora.gguf", tiny_paths["plain"])),
    )
    used, forgotten = (lib.llama_adapter_lora_init(model, path) for _ in range(2))
    assert lib.llama_set_adapters_lora(ctx, api.adapters(used), 1, api.floats(1)) == 0
    lib.llama_adapter_lora_free(used)
    assert (decode(api, ctx, 1), live_resources()["llama_adapter_lora"]) == (0, 2)
    with pytest.raises(ClosedError):
        lib.llama_set_adapters_lora(ctx, api.adapters(used), 1, api.floats(1))
    lib.llama_set_adapters_lora(ctx, api.null, 0, api.null)
    assert live_resources()["llama_adapter_lora"] == 1
    lib.llama_free(ctx)
    lib.llama_model_free(model)
    with pytest.raises(ClosedError):
        lib.llama_adapter_lora_free(forgotten)


def test_a_handle_that_is_never_freed_is_a_leak(api, lib):
    with pytest.raises(AssertionError, match="llama_sampler"), assert_no_leaks():
        copy = api.copy(lib.llama_sampler_init_greedy())
        gc.collect()
    lib.llama_sampler_free(copy)


def test_a_handle_that_c_leaves_in_an_argument_is_owned(tiny_paths):
    ffi, lib = checked.ffi, checked.lib
    tensors = ffi.new("struct ggml_context **")
    file = lib.gguf_init_from_file(bytes(tiny_paths["plain"]), {"no_alloc": True, "ctx": tensors})
    with pytest.raises(WrongThreadError):
        elsewhere(lib.ggml_get_first_tensor, tensors[0])
    lib.ggml_free(tensors[0])
    lib.gguf_free(file)


def test_a_loan_is_accepted_while_it_lasts(tiny_of):
    lib = checked.lib
    with tiny_of() as model, pyllama.Context(model, 256, n_threads=1) as safe:
        with safe.pointer() as ctx, model.pointer() as lent_model:
            memory, own = lib.llama_get_memory(ctx), new_context(lib, lent_model)
            assert lib.llama_memory_seq_pos_max(memory, 0) == -1
            assert elsewhere(lib.llama_model_n_layer, lent_model) > 0
            with pytest.raises(WrongThreadError):
                elsewhere(lib.llama_n_ctx, ctx)
            with pytest.raises(MovedError, match="borrowed from a Context"):
                lib.llama_free(ctx)
        for function, handle in [
            (lib.llama_n_ctx, ctx),
            (lib.llama_memory_can_shift, memory),
            (lib.llama_model_n_layer, lent_model),
        ]:
            with pytest.raises(ClosedError, match="block that has ended"):
                function(handle)
    assert lib.llama_model_n_layer(lib.llama_get_model(own)) > 0
    lib.llama_free(own)


def test_cffis_helpers_take_the_checked_objects():
    ffi, lib = checked.ffi, checked.lib
    assert ffi.addressof(lib, "llama_free") == raw.ffi.addressof(raw.lib, "llama_free")
    sampler = ffi.gc(lib.llama_sampler_init_greedy(), lib.llama_sampler_free)
    assert checked.send(sampler).receive() is sampler
    ffi.release(sampler)
    with pytest.raises(ClosedError):
        lib.llama_sampler_reset(sampler)


@pytest.mark.parametrize("api", ["ctypes"], indirect=True)
def test_ctypes_keywords_are_checked(lib, ctx):
    assert lib.llama_n_ctx(ctx=ctx) == 256
    with pytest.raises(WrongThreadError):
        elsewhere(lambda: lib.llama_n_ctx(ctx=ctx))


@pytest.mark.skipif(not hasattr(raw.lib, "llama_batch_ext_init"), reason="an older llama.cpp")
def test_a_batch_needs_its_context_and_keeps_it(api, lib, model):
    batch = lib.llama_batch_ext_init(ctx := new_context(lib, model))
    lib.llama_batch_ext_free(lib.llama_batch_ext_init(ctx))
    parcel, before = api.send(ctx), live_resources()["llama_context"]
    with pytest.raises(MovedError, match="llama_batch_ext_clear: this llama_context"):
        lib.llama_batch_ext_clear(batch)
    lib.llama_free(parcel.receive())
    lib.llama_batch_ext_clear(batch)
    assert live_resources()["llama_context"] == before
    lib.llama_batch_ext_free(batch)
    assert live_resources()["llama_context"] == before - 1
