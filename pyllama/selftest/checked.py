"""Handles of the checked C API that threads use, send, lock, free and free again.

Between operations a thread owns no handle: each is in a parcel, in a mutex or freed. So whatever
it tries on a handle that it has only seen must be refused.
"""

import contextlib
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random
from typing import Any

import numpy as np

from pyllama import Mutex, Parcel
from pyllama.checked import ffi, lib, reclaim, send
from pyllama.errors import BusyError, ClosedError, MovedError, WrongThreadError
from pyllama.selftest.base import Made, OnTinyModel, refused, some_tokens
from pyllama.selftest.oracle import all_logits, check_greedy, check_logits, expect
from pyllama.testing import Actor, operation

_MAX_IN_TRANSIT = 3
_HAS_BATCH_HANDLES = hasattr(lib, "llama_process")  # an older llama.cpp has none


class _Handles:
    """A context, its memory and batch, and a chain with the sampler that it has taken over."""

    def __init__(self, model: Any) -> None:
        params = lib.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = 32
        params.n_threads = params.n_threads_batch = 1
        self.ctx = lib.llama_init_from_model(model, params)
        self.memory = lib.llama_get_memory(self.ctx)
        self.chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
        self.greedy = lib.llama_sampler_init_greedy()
        lib.llama_sampler_chain_add(self.chain, self.greedy)
        # The handles that the program has to free, by the name of the function that frees each.
        self.owned = {"llama_free": self.ctx, "llama_sampler_free": self.chain}
        if _HAS_BATCH_HANDLES:
            self.batch = self.owned["llama_batch_ext_free"] = lib.llama_batch_ext_init(self.ctx)

    def check(self, random: Random) -> None:
        tokens = some_tokens(random, 6)
        lib.llama_memory_clear(self.memory, False)
        expect(self._decode(tokens), 0, "the status of decoding")
        expect(lib.llama_memory_seq_pos_max(self.memory, 0), len(tokens) - 1, "the last position")
        size = all_logits(tuple(tokens))[-1].nbytes
        logits = ffi.buffer(lib.llama_get_logits_ith(self.ctx, -1), size)
        check_logits(np.frombuffer(logits[:], np.float32), tokens)
        check_greedy(tokens, [lib.llama_sampler_sample(self.chain, self.ctx, -1)])

    def free(self, random: Random) -> None:
        for function, handle in random.sample(list(self.owned.items()), len(self.owned)):
            getattr(lib, function)(handle)

    def _decode(self, tokens: list[int]) -> int:
        if not _HAS_BATCH_HANDLES:
            array = ffi.new("llama_token[]", tokens)
            return lib.llama_decode(self.ctx, lib.llama_batch_get_one(array, len(tokens)))
        lib.llama_batch_ext_clear(self.batch)
        for position, token in enumerate(tokens):
            index = lib.llama_batch_ext_add_token(self.batch, 0, token)
            lib.llama_batch_ext_set_pos(self.batch, index, ffi.new("llama_pos *", position))
        lib.llama_batch_ext_set_output_logits(self.batch, index, True)
        return lib.llama_process(self.ctx, lib.LLAMA_PROCESS_TYPE_DECODE, self.batch)


# Calls that only the owner of the handles may make. The first four involve the context.
_USES: list[Callable[[_Handles], object]] = [
    lambda handles: lib.llama_n_ctx(handles.ctx),
    lambda handles: lib.llama_free(handles.ctx),
    lambda handles: lib.llama_memory_clear(handles.memory, True),
    lambda handles: lib.llama_sampler_sample(handles.chain, handles.ctx, -1),
    lambda handles: lib.llama_sampler_free(handles.chain),
    lambda handles: lib.llama_sampler_reset(handles.greedy),
    lambda handles: send(handles.ctx),
    lambda handles: Mutex(handles.ctx),
]


class CheckedCalls(OnTinyModel):
    def __init__(self) -> None:
        super().__init__()
        self._c_models = deque([self._load_c_model()])  # the last is the one in use
        self._c_parcels: deque[tuple[_Handles, list[Parcel[Any]]]] = deque()
        self._c_locked = self._with_c_model(_Handles)
        self._c_mutex = Mutex(*self._c_locked.owned.values())
        self._c_seen = deque([self._c_locked], maxlen=8)  # long enough for addresses to be reused

    def _load_c_model(self) -> Any:
        params = lib.llama_model_default_params()
        return lib.llama_model_load_from_file(os.fsencode(self._path), params)

    def _with_c_model(self, use: Callable[[Any], Made]) -> Made:
        while True:
            model = self._c_models[-1]
            try:
                return use(model)
            except ClosedError:
                expect(model is self._c_models[-1], False, "whether a closed model is in use")

    def _c_receive(self) -> _Handles:
        try:
            handles, parcels = self._c_parcels.popleft()
        except IndexError:
            handles = self._with_c_model(_Handles)
        else:
            for parcel in parcels:
                parcel.receive()
                refused(parcel.receive, "a second receive()", MovedError)
        self._c_seen.append(handles)
        return handles

    def _c_send(self, handles: _Handles, random: Random) -> None:
        if len(self._c_parcels) < _MAX_IN_TRANSIT:
            self._c_parcels.append((handles, [send(each) for each in handles.owned.values()]))
        else:
            handles.free(random)

    @operation(weight=4)
    def c_decode(self, random: Random) -> None:
        handles = self._c_receive()
        handles.check(random)
        self._c_send(handles, random)

    @operation(weight=4)
    def c_lock(self, random: Random) -> None:
        with contextlib.suppress(TimeoutError), self._c_mutex.lock(random.choice([None, 0])):
            self._c_locked.check(random)
        self._c_seen.append(self._c_locked)

    @operation(weight=10)
    def c_use_unowned(self, random: Random) -> None:
        handles, use = random.choice(self._c_seen.copy()), random.choice(_USES)
        errors = WrongThreadError, MovedError, ClosedError
        refused(partial(use, handles), "a handle that this thread does not own", *errors)

    @operation(weight=0.5)
    def c_free(self, random: Random) -> None:
        handles = self._c_receive()
        handles.free(random)
        successor = self._with_c_model(_Handles)  # it is likely to get the same addresses
        for use in _USES:
            refused(partial(use, handles), "a freed handle", ClosedError)
        successor.check(random)
        self._c_send(successor, random)

    @operation(weight=0.5)
    def c_reclaim(self, random: Random) -> None:
        handles = self._c_receive()
        with Actor() as receiver:
            receiver.do(send(handles.ctx).receive)
            refused(lambda: reclaim(handles.ctx), "reclaim() from a live thread", WrongThreadError)
        reclaim(handles.ctx)
        handles.check(random)
        self._c_send(handles, random)

    @operation(weight=0.5)
    def c_reenter(self, random: Random) -> None:
        handles, calls = self._c_receive(), []

        def call_back_in(_: object) -> bool:  # What this raises goes to sys.unraisablehook.
            calls.append(use := random.choice(_USES[:4]))
            refused(partial(use, handles), "a call from a callback", BusyError)
            return False

        callback = ffi.callback("ggml_abort_callback", call_back_in)
        lib.llama_set_abort_callback(handles.ctx, callback, ffi.NULL)
        handles.check(random)
        lib.llama_set_abort_callback(handles.ctx, ffi.NULL, ffi.NULL)
        expect(bool(calls), True, "whether the callback ran")
        self._c_send(handles, random)

    @operation(weight=3)
    def c_read_model(self, random: Random) -> None:
        count = self._with_c_model(
            lambda model: lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
        )
        expect(count, len(all_logits((0,))[0]), "the size of the vocabulary")

    @operation(weight=0.3)
    def c_free_model(self, random: Random) -> None:
        """Two threads race to free it, while others read it and its contexts live on."""
        self._c_models.append(self._load_c_model())
        old, freed = self._c_models.popleft(), []

        def free() -> None:
            with contextlib.suppress(ClosedError):
                lib.llama_model_free(old)
                freed.append(old)

        with ThreadPoolExecutor(1) as rival:
            racing = rival.submit(free)
            free()
            racing.result()
        expect(len(freed), 1, "the number of frees that were accepted")
        refused(lambda: lib.llama_model_n_layer(old), "a freed model", ClosedError)

    def finish(self) -> None:
        lib.llama_model_free(self._c_models.pop())
        while self._c_parcels:
            self._c_receive().free(Random(0))
        with self._c_mutex.lock():
            self._c_locked.free(Random(0))
