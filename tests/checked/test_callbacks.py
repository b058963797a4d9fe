"""Callbacks live while C has them, and their exceptions reach the caller."""

import gc
import signal
import weakref

import numpy as np
import pytest

from tests.checked.support import churn, decode, new_context

EVAL = "ggml_backend_sched_eval_callback"


class Recorder:
    def __init__(self, result=False):
        self.calls, self.result = 0, result

    def __call__(self, *_):
        self.calls += 1
        return self.result


def fail(*_):
    raise KeyError("from the callback")


def test_one_in_the_parameters_lives_as_long_as_the_context(api, lib, model):
    is_alive = weakref.ref(recorder := Recorder())
    ctx = new_context(lib, model, cb_eval=api.callback(EVAL, recorder))
    del recorder
    churn(api)
    assert decode(api, ctx, 1) == 0 and is_alive().calls > 0
    lib.llama_free(ctx)
    churn(api)
    assert is_alive() is None


def test_one_that_is_replaced_is_let_go(api, lib, ctx):
    is_alive = weakref.ref(recorder := Recorder())
    lib.llama_set_abort_callback(ctx, api.abort_callback(recorder), api.null)
    del recorder
    churn(api)
    assert decode(api, ctx, 1) == 0 and is_alive().calls > 0
    lib.llama_set_abort_callback(ctx, api.null, api.null)
    churn(api)
    assert is_alive() is None


@pytest.mark.parametrize("at_ask", [True, False])
def test_an_exception_reaches_the_caller_and_spoils_no_logits(api, lib, model, ctx, own, at_ask):
    def observe(_tensor, ask, _data):
        return fail() if ask == at_ask and not errors else True

    errors = []
    watched = own(new_context(lib, model, cb_eval=api.callback(EVAL, observe)), "llama_free")
    with pytest.raises(KeyError, match="from the callback") as caught:
        decode(api, watched, 1, 2)
    errors.append(caught.value)
    assert "observe" in [entry.name for entry in caught.traceback]
    assert decode(api, watched, 3) == decode(api, ctx, 1, 2, 3) == 0
    logits = [np.asarray(lib.llama_get_logits_ith(each, -1)) for each in (watched, ctx)]
    np.testing.assert_allclose(*logits, atol=0.01)


def test_a_forgotten_result_is_an_error(api, lib, model, own):
    ctx = own(new_context(lib, model, cb_eval=api.callback(EVAL, Recorder(None))), "llama_free")
    with pytest.raises(TypeError):
        decode(api, ctx, 1)


def test_an_exception_cancels_a_load(api, load):
    with pytest.raises(KeyError):
        load(progress_callback=api.callback("llama_progress_callback", fail))


def test_what_a_call_made_is_freed_if_a_callback_raised(api, lib, model):
    old, data = api.array("ggml_log_callback", 1), api.array("void *", 1)
    lib.llama_log_get(old, data)
    lib.llama_log_set(api.callback("ggml_log_callback", fail), api.null)
    try:
        with pytest.raises(KeyError):
            new_context(lib, model)  # The check for leaks sees the context if it is left.
    finally:
        lib.llama_log_set(old[0], data[0])


def test_a_sampler_of_ones_own_is_kept_and_may_raise(api, lib, ctx):
    def apply(_sampler, candidates):
        candidates[0].selected = choices.pop()

    choices, interface = [-1, 7], api.array("struct llama_sampler_i", 1)
    interface[0].apply = api.field_callback("llama_sampler_i", "apply", apply)
    sampler = lib.llama_sampler_init(interface, api.null)
    del interface
    churn(api)
    decode(api, ctx, 1)
    assert lib.llama_sampler_sample(sampler, ctx, -1) == 7
    with pytest.raises(ValueError, match="selects no token"):
        lib.llama_sampler_sample(sampler, ctx, -1)
    with pytest.raises(IndexError, match="empty list"):
        lib.llama_sampler_sample(sampler, ctx, -1)
    lib.llama_sampler_free(sampler)


def test_an_exception_on_a_worker_thread_reaches_the_caller(api, lib, own):
    def compute(_output, _input, index, _count, _data):
        if index == 1:
            fail()

    params = api.struct("ggml_init_params")
    params.mem_size = 2**20
    ctx = own(lib.ggml_init(params), "ggml_free")
    tensor, graph = lib.ggml_new_tensor_1d(ctx, lib.GGML_TYPE_F32, 4), lib.ggml_new_graph(ctx)
    node = lib.ggml_map_custom1(
        ctx, tensor, api.callback("ggml_custom1_op_t", compute), 2, api.null
    )
    lib.ggml_build_forward_expand(graph, node)
    gc.collect()
    with pytest.raises(KeyError):
        lib.ggml_graph_compute_with_ctx(ctx, graph, 2)


def test_ctrl_c_during_a_decode_is_never_lost_in_a_callback(api, lib, model, own):
    observe = api.callback(EVAL, lambda *_: True)
    ctx = own(new_context(lib, model, cb_eval=observe), "llama_free")
    memory, fired = lib.llama_get_memory(ctx), []

    def interrupt(*_):
        fired.append(True)
        raise KeyboardInterrupt

    lib.llama_decode(ctx, batch := lib.llama_batch_get_one([1] * 64, 64))
    older = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        for _ in range(20):
            fired.clear()
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                while not fired:
                    lib.llama_memory_clear(memory, False)
                    lib.llama_decode(ctx, batch)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, older)


def test_a_sampler_that_was_made_by_hand_needs_no_name(api, lib, ctx):
    def apply(_sampler, candidates):
        candidates[0].selected = 4

    sampler, interface = (
        api.array("struct llama_sampler", 1),
        api.array("struct llama_sampler_i", 1),
    )
    interface[0].apply = api.field_callback("llama_sampler_i", "apply", apply)
    sampler[0].iface = interface
    decode(api, ctx, 1)
    assert lib.llama_sampler_sample(sampler, ctx, -1) == 4


@pytest.mark.parametrize("api", ["cffi"], indirect=True)
def test_cffis_other_spellings_of_a_callback_work(api, lib):
    assert api.callback("int(int)", abs)(-3) == 3
    params = api.struct("llama_opt_params")
    params.param_filter = lib.llama_opt_param_filter_all
    assert params.param_filter(api.null, api.null)
