"""The checked API through each back end, with one way to spell what differs."""

import ctypes
import importlib.util

from pyllama import bindgen, checked
from pyllama.raw import build

BACKENDS = "cffi", "ctypes"


class Binding:
    def tokens(self, *ids):
        return self.array("int32_t", ids)

    def floats(self, *values):
        return self.array("float", values)

    def adapters(self, *items):
        return self.array("struct llama_adapter_lora *", items)

    def abort_callback(self, function):
        return self.callback("ggml_abort_callback", function)


class Cffi(Binding):
    name, send, reclaim = "cffi", staticmethod(checked.send), staticmethod(checked.reclaim)

    def __init__(self):
        self.ffi, self.lib, self.bare = checked.ffi, checked.lib, checked.bare
        self.null, self.callback = self.ffi.NULL, self.ffi.callback

    def pointer(self, address):
        return self.ffi.cast("void *", address)

    def copy(self, pointer):
        return self.ffi.cast(self.ffi.typeof(pointer), pointer)

    def array(self, item, items):
        """An array of the C type `item`, from a count or from its items."""
        return self.ffi.new(f"{item}[]", items)

    def struct(self, name):
        return self.ffi.new(f"{'' if name.endswith('_t') else 'struct '}{name} *")[0]

    def field_callback(self, struct, field, function):
        return self.callback(dict(self.ffi.typeof(f"struct {struct}").fields)[field].type, function)

    def text(self, data):
        """A string for a struct's field."""
        return self.ffi.new("char[]", data)

    def string(self, result):
        return self.ffi.string(result)


class Ctypes(Binding):
    name, null = "ctypes", None

    def __init__(self, path):
        spec = importlib.util.spec_from_file_location("checked_llama", path)
        spec.loader.exec_module(lib := importlib.util.module_from_spec(spec))
        self.lib, self.send, self.reclaim, self.bare = lib, lib.send, lib.reclaim, lib.bare

    def pointer(self, address):
        return ctypes.cast(address, ctypes.POINTER(ctypes.c_char))

    def copy(self, pointer):
        return type(pointer).from_buffer_copy(pointer)

    def array(self, item, items):
        kind = self._type(item)
        return (kind * items)() if isinstance(items, int) else (kind * len(items))(*items)

    def _type(self, name):
        name = name.removeprefix("const ").removeprefix("struct ")
        if name in ("char *", "void *"):
            return ctypes.c_char_p if name == "char *" else ctypes.c_void_p
        if name.endswith("*"):
            return ctypes.POINTER(self._type(name[:-1].strip()))
        short = name.replace("unsigned char", "uint8").replace("unsigned ", "u")
        scalar = getattr(ctypes, f"c_{short}", None) or getattr(ctypes, f"c_{short[:-2]}", None)
        return scalar or getattr(self.lib, name)

    def struct(self, name):
        return self._type(name)()

    def callback(self, name, function):
        return getattr(self.lib, name)(function)

    def field_callback(self, struct, field, function):
        return dict(self._type(struct)._fields_)[field](function)

    def text(self, data):
        return data

    def string(self, result):
        return result


def write_ctypes_module(folder):
    path = folder / "checked_llama.py"
    path.write_text(bindgen.generate(build.prefix, "ctypes", checked=True).text, "utf-8")
    return path


def load(backend, ctypes_module):
    return Cffi() if backend == "cffi" else Ctypes(ctypes_module)
