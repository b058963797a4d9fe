"""A picture, known by its content."""

import hashlib
import os
import struct
import sys
from typing import TYPE_CHECKING, Any, TypeAlias, final

import numpy as np
import numpy.typing as npt

from pyllama._support.extras import needs_extra

if TYPE_CHECKING:
    import PIL.Image

MAX_PIXELS = 2**26  # enough for a phone's 64 megapixels, and below the count that Pillow warns of
MAX_FILE = 2**28

Source: TypeAlias = (
    "str | os.PathLike[str] | bytes | bytearray | memoryview | PIL.Image.Image"
    " | npt.NDArray[np.uint8] | Image"
)


@final
class Image:
    """An immutable picture. Two are equal if their pixels are.

    `source` is a path, the bytes of a file, a PIL image, or uint8 RGB of height x width x 3.
    """

    __slots__ = ("__weakref__", "_digest", "_height", "_pixels", "_width")
    _digest: bytes
    _pixels: bytes
    _width: int
    _height: int

    def __new__(cls, source: Source) -> "Image":
        # This is not `__init__`, because calling that a second time would change the picture.
        if isinstance(source, Image):
            return source
        self = super().__new__(cls)
        read = _read_array if isinstance(source, np.ndarray) else _decode
        self._width, self._height, self._pixels = read(source)
        digest = hashlib.sha256(struct.pack("<II", self._width, self._height))
        digest.update(self._pixels)
        self._digest = digest.digest()
        return self

    @property
    def width(self) -> int:
        return self._width

    @property
    def height(self) -> int:
        return self._height

    def __native__(self) -> tuple[bytes, bytes]:
        """The rows of RGB pixels, and the SHA-256 of the width, the height and those rows."""
        return self._pixels, self._digest

    def __eq__(self, other: object) -> bool:
        return self._digest == other._digest if isinstance(other, Image) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._digest)

    def __reduce__(self) -> tuple[Any, ...]:
        rows = np.frombuffer(self._pixels, np.uint8).reshape(self._height, self._width, 3)
        return Image, (rows,)

    def __repr__(self) -> str:
        return f"<Image {self._width}x{self._height} {self._digest.hex()[:8]}>"


def check_file_size(size: int) -> None:
    if size > MAX_FILE:
        raise ValueError(f"the picture is past the limit of {MAX_FILE} bytes; scale it down")


def _check_pixels(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise ValueError(f"the picture is empty: it has {width} x {height} pixels")
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"the picture has {width} x {height} pixels, past the limit of {MAX_PIXELS}; "
            "scale it down"
        )


def _read_array(array: Any) -> tuple[int, int, bytes]:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3:
        raise ValueError(
            "an array must be uint8 RGB of the shape (height, width, 3), "
            f"not {array.dtype} of the shape {array.shape}; convert it, or give a PIL image"
        )
    height, width, _ = array.shape
    _check_pixels(width, height)
    return width, height, array.tobytes()


def _decode(source: Any) -> tuple[int, int, bytes]:
    if isinstance(source, str | os.PathLike):
        source = _read_file(source)
    if isinstance(source, bytes | bytearray | memoryview):
        check_file_size(memoryview(source).nbytes)
        source = bytes(source)
    # Pillow may not be installed. Whoever has a PIL image has imported it already.
    elif not isinstance(source, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        raise TypeError(
            "an Image is made from a path, the bytes of a file, a PIL image or an RGB array, "
            f"not a {type(source).__name__}"
        )
    with needs_extra("image", "Reading a picture"):
        from pyllama.core.media.decoding import decode, open_file
    picture = open_file(source) if isinstance(source, bytes) else source
    _check_pixels(*picture.size)
    return decode(picture, may_change=picture is not source)


def _read_file(path: "str | os.PathLike[str]") -> bytes:
    if isinstance(path, str) and path.startswith(("http://", "https://", "data:")):
        raise ValueError(f"{path!r:.60} is a URL, which Image does not open; give it the bytes")
    with open(path, "rb") as file:
        check_file_size(os.fstat(file.fileno()).st_size)
        return file.read(MAX_FILE + 1)  # a device or a pipe reports no size, and may never end
