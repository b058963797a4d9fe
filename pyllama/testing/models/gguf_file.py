"""Just enough of the GGUF format to write the tiny model without the `gguf` package."""

import struct
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

Value = bool | int | float | str | list[int] | list[float] | list[str]

_VERSION = 3
_ALIGNMENT = 32
_UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _ARRAY = range(4, 10)
_TENSOR_F32 = 0


def gguf_bytes(metadata: Mapping[str, Value], tensors: Mapping[str, NDArray[np.float32]]) -> bytes:
    head = b"GGUF" + struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))
    for key, value in metadata.items():
        head += _string(key) + _typed(value)
    data = b""
    for name, tensor in tensors.items():
        layout = f"<I{tensor.ndim}QIQ"
        head += _string(name)
        head += struct.pack(layout, tensor.ndim, *reversed(tensor.shape), _TENSOR_F32, len(data))
        data += _padded(tensor.astype("<f4").tobytes())
    return _padded(head) + data


def _typed(value: Value) -> bytes:
    match value:
        case bool():
            return struct.pack("<I?", _BOOL, value)
        case int():
            return struct.pack("<II", _UINT32, value)
        case float():
            return struct.pack("<If", _FLOAT32, value)
        case str():
            return struct.pack("<I", _STRING) + _string(value)
        case [str(), *_]:
            texts = b"".join(_string(str(text)) for text in value)
            return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + texts
        case [float(), *_]:
            return struct.pack(f"<IIQ{len(value)}f", _ARRAY, _FLOAT32, len(value), *value)
        case _:
            return struct.pack(f"<IIQ{len(value)}i", _ARRAY, _INT32, len(value), *value)


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % _ALIGNMENT)
