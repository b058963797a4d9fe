"""Valid objects of each kind, and arguments for any function, made from its signature alone.

The sweep and the random walk share this. They run it in child processes, since a failure of theirs
is a crash.
"""

import contextlib
import ctypes
import math
import os
import resource
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from pyllama import NativeError
from pyllama.bindgen import model as c
from pyllama.bindgen.checks.matching import struct_name, target_of
from pyllama.bindgen.checks.pieces import integer_range
from pyllama.bindgen.python_text import python_type
from pyllama.errors import OwnershipError

REFUSALS = ValueError, TypeError, OverflowError, IndexError, OwnershipError, ctypes.ArgumentError
COUNT, N_VOCAB = 64, 288
FLOATS = 0.0, -1.0, 1e30, math.inf, math.nan
_INTEGERS = -2, -1, 0, 1, 2, 3, 5, 33, COUNT + 1, 255, 256, 257, N_VOCAB, 2**16, 2**31 - 1, 2**31
_LARGE = {
    "llama_batch_ext": "llama_batch_ext_free",
    "llama_context": "llama_free",
    "llama_model": "llama_model_free",
    "mtmd_context": "mtmd_free",
    "ggml_backend_sched": "ggml_backend_sched_free",
}
_STRINGS = {
    "grammar_str": b'root ::= "ab"',
    "grammar_root": b"root",
    "tmpl": b"chatml",
    "key": b"general.name",
    "name": b"output_norm.weight",
}


def boundaries(ctype):
    low, high = integer_range(ctype)
    return sorted({low, high, high + 1, *(each for each in _INTEGERS if low <= each <= high)})


class NoValue(Exception):
    """A parameter has a type of which there is no object here."""


class World:
    """A tiny model, a context with four tokens decoded, and the other objects on demand."""

    def __init__(self, binding, headers, folder, kind="plain"):
        self.binding, self.lib, self.folder = binding, binding.lib, Path(folder)
        self.records = {each.name: each for each in headers.all(c.Record)}
        self.path = bytes(self.folder / f"{kind}.gguf")
        self.scratch = bytes(Path(tempfile.mkdtemp(dir=folder)) / "scratch")
        self.objects = {}

    def get(self, kind):
        if kind not in self.objects:
            if not hasattr(self, f"_{kind}"):
                raise NoValue(kind)
            self.objects[kind] = getattr(self, f"_{kind}")()
        return self.objects[kind]

    def renew(self):
        """Start again, with no objects. The large ones are freed."""
        for kind, free in _LARGE.items():
            if kind in self.objects:
                with contextlib.suppress(OwnershipError):
                    getattr(self.lib, free)(self.objects[kind])
        self.objects = {}

    def decode(self, ctx, *tokens):
        batch = self.lib.llama_batch_get_one(self.binding.tokens(*tokens), len(tokens))
        return self.lib.llama_decode(ctx, batch)

    def use(self, kind, handle):
        """Do what a program would do next, since a bad value may crash only then."""
        lib = self.lib
        if kind == "llama_context":
            self.decode(handle, 5)
            self.decode(handle, 6, 7)
            lib.llama_sampler_sample(self.get("llama_sampler"), handle, -1)
        elif kind == "llama_sampler":
            for _ in range(2):
                lib.llama_sampler_sample(self.chain(handle), self.get("llama_context"), -1)
        elif kind == "llama_batch_ext":
            lib.llama_process(self.get("llama_context"), lib.LLAMA_PROCESS_TYPE_DECODE, handle)
        elif kind == "llama_model":
            self.use("llama_context", self.context(handle))

    def chain(self, *samplers):
        lib = self.lib
        chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
        for sampler in samplers:
            lib.llama_sampler_chain_add(chain, lib.llama_sampler_clone(sampler))
        lib.llama_sampler_chain_add(chain, lib.llama_sampler_init_dist(1))
        return chain

    def context(self, model):
        return self.lib.llama_init_from_model(model, self.struct("llama_context_params"))

    def struct(self, name):
        """A new, valid struct."""
        lib = self.lib
        if name == "llama_batch":
            return self._llama_batch()
        makers = name.replace("_params", "_default_params"), f"{name}_default"
        maker = next((getattr(lib, each) for each in makers if hasattr(lib, each)), None)
        try:
            made = maker() if maker and name.endswith(("params", "opt")) else None
        except TypeError:
            made = lib.ggml_threadpool_params_default(1) if "threadpool" in name else None
        made = self.binding.struct(name) if made is None else made
        if name == "llama_context_params":
            made.n_ctx, made.n_batch, made.n_ubatch = 512, 32, 16
            made.n_seq_max = 1 if b"t5" in self.path else 2
            made.n_threads = made.n_threads_batch = 1
        elif name == "mtmd_context_params":
            made.n_threads, made.warmup = 1, False
        elif name == "llama_chat_message":
            made.role, made.content = self.binding.text(b"user"), self.binding.text(b"hi")
        elif name == "mtmd_input_text":
            made.text = self.binding.text(b"hello")
        elif name == "llama_token_data_array":
            made.data, made.size = self.binding.array("struct llama_token_data", 8), 8
        elif name == "llama_embd":
            made.data, made.n_rows, made.n_embd = self.binding.array("float", COUNT), 1, COUNT
        elif name == "ggml_init_params":
            made.mem_size = 2**20
        return made

    def argument(self, function, name, ctype):
        """A value with which the call is likely to succeed."""
        binding, target = self.binding, target_of(ctype)
        if scalar := python_type(ctype):
            return {"float": 0.5, "bool": True}.get(scalar, self._number(function, name, ctype))
        if not target:
            return self.struct(struct_name(ctype))
        if isinstance(target, c.Signature) or "user" in name or name.endswith("callback_data"):
            return binding.null
        if target == c.Builtin("char", const=True):
            return self._string(function, name)
        if target == c.Builtin("FILE"):
            raise NoValue("FILE")
        if kind := struct_name(target):
            if hasattr(self, f"_{kind}") or self.records[kind].fields is None:
                return self.get(kind)
            return self.array(target, [self.struct(kind)])
        if inner := target_of(target):
            if inner == c.Builtin("char", const=True):
                text = self.path if name == "paths" else b"a"
                return self.array(target, [binding.text(text)] * 4)
            if (kind := struct_name(inner)) and not name.startswith("out"):
                return self.array(target, [self.argument(function, name, target)])
        return self.array(target, COUNT)

    def array(self, item, items):
        if isinstance(item, c.Array) or isinstance(target_of(item), c.Signature):
            raise NoValue(c.spell(item))
        name = c.spell(_without_const(item)).replace("struct ggml_bf16_t", "ggml_bf16_t")
        return self.binding.array("char" if name == "void" else name, items)

    def _number(self, function, name, ctype):
        if isinstance(ctype.resolved, c.Tag):
            return 1 if function == "llama_process" else 0
        if name in ("n_vocab", "n_embd"):
            return N_VOCAB if name == "n_vocab" else COUNT
        if name in ("buf_size", "size", "length", "n_tokens_max", "text_len_max", "maxlen"):
            return COUNT
        if name in ("i", "idx") and ("_ith" in function or function.endswith("_sample")):
            return -1
        is_index = name in ("i", "idx", "index", "offset", "embd", "flags") or "_id" in name
        return 0 if is_index else 1

    def _string(self, function, name):
        if name in _STRINGS:
            return _STRINGS[name]
        if name == "path_lora":
            return bytes(self.folder / "lora.gguf")
        if name == "mmproj_fname":
            return bytes(self.folder / "projector.gguf")
        is_read = name in ("path_model", "fname_inp") or function == "gguf_init_from_file"
        if is_read and "save" not in function:
            return self.path
        return self.scratch if "path" in name or "name" in name else b"hello world"

    def _llama_model(self):
        return self.lib.llama_model_load_from_file(self.path, self.struct("llama_model_params"))

    def _llama_vocab(self):
        return self.lib.llama_model_get_vocab(self.get("llama_model"))

    def _llama_context(self):
        ctx = self.context(self.get("llama_model"))
        with contextlib.suppress(ValueError):  # An encoder-decoder model is left to encode first.
            self.decode(ctx, 1, 50, 60, 70)
        return ctx

    def _llama_memory_i(self):
        return self.lib.llama_get_memory(self.get("llama_context"))

    def _llama_sampler(self):
        return self.chain()

    def _llama_adapter_lora(self):
        path = bytes(self.folder / "lora.gguf")
        return self.lib.llama_adapter_lora_init(self.get("llama_model"), path)

    def _llama_batch(self):
        batch = self.lib.llama_batch_init(40, 0, 1)
        for at in range(40):
            batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.logits[at] = 5, at, 1, 1
            batch.seq_id[at][0] = 0 if b"t5" in self.path else 1
        batch.n_tokens = 2
        return batch

    def _llama_batch_ext(self):
        batch = self.lib.llama_batch_ext_init(self.get("llama_context"))
        self.lib.llama_batch_ext_add_token(batch, 0, 5)
        self.lib.llama_batch_ext_set_pos(batch, 0, self.binding.tokens(4))
        self.lib.llama_batch_ext_set_output_logits(batch, 0, True)
        return batch

    def _gguf_context(self):
        params = self.binding.struct("gguf_init_params")
        params.no_alloc = True
        return self.lib.gguf_init_from_file(self.path, params)

    def _ggml_context(self):
        return self.lib.ggml_init(self.struct("ggml_init_params"))

    def _ggml_backend_device(self):
        return self.lib.ggml_backend_dev_by_name(b"CPU")

    def _ggml_backend_reg(self):
        return self.lib.ggml_backend_reg_by_name(b"CPU")

    def _ggml_backend_buffer_type(self):
        return self.lib.ggml_backend_cpu_buffer_type()

    def _ggml_backend(self):
        return self.lib.ggml_backend_init_by_name(b"CPU", self.binding.null)

    def _ggml_backend_buffer(self):
        return self.lib.ggml_backend_alloc_buffer(self.get("ggml_backend"), 1024)

    def _ggml_threadpool(self):
        params = self.binding.array("struct ggml_threadpool_params", 1)
        self.lib.ggml_threadpool_params_init(params, 1)
        return self.lib.ggml_threadpool_new(params)

    def _ggml_opt_dataset(self):
        return self.lib.ggml_opt_dataset_init(*[self.lib.GGML_TYPE_I32] * 2, 8, 8, 2, 1)

    def _ggml_opt_result(self):
        return self.lib.ggml_opt_result_init()

    def _ggml_tensor(self):
        lib, params = self.lib, self.struct("ggml_init_params")
        params.no_alloc = True
        tensor = lib.ggml_new_tensor_1d(ctx := lib.ggml_init(params), lib.GGML_TYPE_F32, COUNT)
        lib.ggml_backend_alloc_ctx_tensors(ctx, self.get("ggml_backend"))
        return tensor

    def _ggml_cgraph(self):
        lib, ctx = self.lib, self.get("ggml_context")
        graph, tensor = lib.ggml_new_graph(ctx), self.get("ggml_tensor")
        lib.ggml_build_forward_expand(graph, lib.ggml_add(ctx, tensor, tensor))
        return graph

    def _ggml_gallocr(self):
        return self.lib.ggml_gallocr_new(self.get("ggml_backend_buffer_type"))

    def _ggml_backend_sched(self):
        backends = [self.get("ggml_backend")]
        return self.lib.ggml_backend_sched_new(backends, self.binding.null, 1, 2048, False, False)

    def _mtmd_context(self):
        params, path = self.struct("llama_model_params"), bytes(self.folder / "vision.gguf")
        self.objects["llama_model"] = model = self.lib.llama_model_load_from_file(path, params)
        path = bytes(self.folder / "projector.gguf")
        return self.lib.mtmd_init_from_file(path, model, self.struct("mtmd_context_params"))

    def _mtmd_bitmap(self):
        return self.lib.mtmd_bitmap_init(32, 24, bytes(32 * 24 * 3))

    def _mtmd_input_chunks(self):
        lib, text = self.lib, self.array(c.Tag("struct", "mtmd_input_text"), 1)
        marker = self.binding.string(lib.mtmd_default_marker())
        text[0].text, text[0].parse_special = self.binding.text(marker), True
        with contextlib.suppress(AttributeError):
            text[0].text_len = len(marker)
        chunks, bitmaps = lib.mtmd_input_chunks_init(), [self.get("mtmd_bitmap")]
        assert lib.mtmd_tokenize(self.get("mtmd_context"), chunks, text, bitmaps, 1) == 0
        return chunks

    def _mtmd_input_chunk(self):
        return self.lib.mtmd_input_chunks_get(self.get("mtmd_input_chunks"), 1)

    def _mtmd_image_tokens(self):
        return self.lib.mtmd_input_chunk_get_tokens_image(self.get("mtmd_input_chunk"))

    def _mtmd_batch(self):
        return self.lib.mtmd_batch_init(self.get("mtmd_context"))

    def _mtmd_helper_resampler(self):
        return self.lib.mtmd_helper_resampler_init(8000, 16000)


def _without_const(ctype):
    if isinstance(ctype, c.Pointer):
        return c.Pointer(_without_const(ctype.target.resolved))
    return (
        c.Tag(ctype.kind, ctype.name, ctype.tagged)
        if isinstance(ctype, c.Tag)
        else c.Builtin(ctype.name)
    )


def in_child(work, seconds):
    """Run `work(say)` in a fork. If that fails, returns how, after the last thing that it said.

    An assertion that the guard caught counts too: through ctypes it would have ended the process.
    """
    with tempfile.TemporaryFile() as said, tempfile.TemporaryFile() as errors:

        def say(text):
            os.pwrite(said.fileno(), text.encode()[:2000].ljust(2000), 0)

        sys.stdout.flush()
        if not (pid := os.fork()):
            os.dup2(errors.fileno(), 1)
            os.dup2(errors.fileno(), 2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_AS, (3 * 2**30, 3 * 2**30))
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
            signal.alarm(10 * seconds)
            try:
                work(say)
            except NativeError as error:
                os.write(2, f"\nNativeError: {str(error)[-200:]}".encode())
                os._exit(1)
            except BaseException:
                os.write(2, traceback.format_exc()[-600:].replace("\n", " | ").encode())
                os._exit(1)
            os._exit(0)
        if not (status := os.waitpid(pid, 0)[1]):
            return None
        errors.seek(0)
        last = (errors.read().decode(errors="replace").strip().splitlines() or [""])[-1]
        how = signal.Signals(os.WTERMSIG(status)).name if os.WIFSIGNALED(status) else ""
        return f"{os.pread(said.fileno(), 2000, 0).decode().strip()}: {how} {last[-600:]}"
