"""C's own types, and what ctypes calls them."""

import ctypes

CTYPES_NAMES = {
    "bool": "c_bool",
    "char": "c_char",
    "signed char": "c_byte",
    "unsigned char": "c_ubyte",
    "wchar_t": "c_wchar",
    "short": "c_short",
    "unsigned short": "c_ushort",
    "int": "c_int",
    "unsigned int": "c_uint",
    "long": "c_long",
    "unsigned long": "c_ulong",
    "long long": "c_longlong",
    "unsigned long long": "c_ulonglong",
    "float": "c_float",
    "double": "c_double",
    "long double": "c_longdouble",
    "size_t": "c_size_t",
    "ssize_t": "c_ssize_t",
    "ptrdiff_t": "c_ssize_t",
    "intptr_t": "c_ssize_t",
    "uintptr_t": "c_size_t",
    **{f"{u}int{bits}_t": f"c_{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
FLOATING = frozenset({"float", "double", "long double"})

# ctypes and CFFI know these by name. `system.py` has the system's other typedefs.
STANDARD_TYPEDEFS = ("bool", "FILE", *(name for name in CTYPES_NAMES if name.endswith("_t")))

POINTER_SIZE = ctypes.sizeof(ctypes.c_void_p)


def size_and_alignment(name: str) -> tuple[int, int]:
    scalar = getattr(ctypes, CTYPES_NAMES[name])
    return ctypes.sizeof(scalar), ctypes.alignment(scalar)


def is_unsigned(name: str) -> bool:
    return name.startswith("u") or name in ("size_t", "bool")


def canonical_name(words: list[str]) -> str:
    """The one spelling of specifiers such as `long unsigned int`."""
    if words == ["_Bool"]:
        return "bool"
    rest = sorted((word for word in words if word not in ("signed", "unsigned")), reverse=True)
    base = " ".join(word for word in rest if word != "int") or "int"
    if "unsigned" in words:
        return f"unsigned {base}"
    return "signed char" if "signed" in words and base == "char" else base
