"""A picture, known by its content.

A scanned page may be 12 KB as a file and 36 MB as pixels, and a request may wait for long. So an
`Image` that is made from a file decodes it once, to check it and to hash the pixels, and then keeps
only the file's bytes. They are decoded again when the projector needs the pixels.
"""

import hashlib
import os
import struct
import sys
import weakref
from typing import TYPE_CHECKING, Any, TypeAlias, final

import numpy as np
import numpy.typing as npt

from pyllama._support.extras import needs_extra
from pyllama.core.media.unpacking import MAX_PIXELS, turn_to_unpack

if TYPE_CHECKING:
    import PIL.Image

MAX_FILE = 2**28

Source: TypeAlias = (
    "str | os.PathLike[str] | bytes | bytearray | memoryview | PIL.Image.Image"
    " | npt.NDArray[np.uint8] | Image"
)

# The pixels of the latest file, while its `Image` lives. They spare a lone photo a second decoding.
_latest: "weakref.WeakKeyDictionary[Image, bytes]" = weakref.WeakKeyDictionary()
# By a file's SHA-256, the width, the height and the digest of its pixels. A chat sends its pictures
# again at each turn, and those that the engine still has cached then need not be decoded at all.
_known_files: dict[bytes, tuple[int, int, bytes]] = {}
_FILES_KNOWN = 4096


@final
class Image:
    """An immutable picture. Two are equal if their pixels are.

    `source` is a path, the bytes of a file, a PIL image, or uint8 RGB of height x width x 3.
    """

    __slots__ = ("__weakref__", "_data", "_digest", "_height", "_is_file", "_width")
    _data: bytes  # the file or the pixels, whichever is smaller
    _is_file: bool
    _digest: bytes
    _width: int
    _height: int

    def __new__(cls, source: Source) -> "Image":
        # This is not `__init__`, because calling that a second time would change the picture.
        if isinstance(source, Image):
            return source
        self = super().__new__(cls)
        if (file := _file_bytes(source)) is None:
            self._take_pixels(source, may_change=False)
        else:
            self._take_file(file)
        return self

    def _take_file(self, file: bytes) -> None:
        global _latest
        key = hashlib.sha256(file).digest()
        if not (known := _known_files.get(key)):
            with turn_to_unpack(*stored_size(file)):
                self._take_pixels(_open(file), may_change=True)
                if len(self._data) <= len(file):
                    return
                _latest = weakref.WeakKeyDictionary({self: self._data})
            if len(_known_files) >= _FILES_KNOWN:
                _known_files.clear()
            known = _known_files[key] = self._width, self._height, self._digest
        self._width, self._height, self._digest = known
        self._data, self._is_file = file, True

    def _take_pixels(self, picture: Any, may_change: bool) -> None:
        _checked_size(picture)
        self._width, self._height, self._data = _unpack(picture, may_change)
        self._digest, self._is_file = _digest(self._width, self._height, self._data), False

    @property
    def width(self) -> int:
        return self._width

    @property
    def height(self) -> int:
        return self._height

    def __native__(self) -> bytes:
        """The SHA-256 of the width, the height and the pixels."""
        return self._digest

    def __eq__(self, other: object) -> bool:
        return self._digest == other._digest if isinstance(other, Image) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._digest)

    def __copy__(self) -> "Image":
        return self

    def __deepcopy__(self, memo: object) -> "Image":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has the pixels, since another Pillow may decode the file differently."""
        rows = np.frombuffer(pixels_of(self), np.uint8).reshape(self._height, self._width, 3)
        return Image, (rows,)

    def __repr__(self) -> str:
        return f"<Image {self._width}x{self._height} {self._digest.hex()[:8]}>"


def pixels_of(image: Image) -> bytes:
    """The rows of RGB pixels. This may decode the file, so keep them no longer than need be."""
    if not image._is_file:  # noqa: SLF001
        return image._data  # noqa: SLF001
    if pixels := _latest.get(image):
        return pixels
    width, height, pixels = _unpack(_open(image._data), may_change=True)  # noqa: SLF001
    if _digest(width, height, pixels) != image.__native__():
        raise ValueError("the picture's file gives other pixels each time; it may be damaged")
    return pixels


def stored_size(file: bytes) -> tuple[int, int]:
    """The width and the height by the file's header. Turning a photo upright may swap the two."""
    return _checked_size(_open(file))


def check_file_size(size: int) -> None:
    if size > MAX_FILE:
        raise ValueError(f"the picture is past the limit of {MAX_FILE} bytes; scale it down")


def _digest(width: int, height: int, pixels: bytes) -> bytes:
    digest = hashlib.sha256(struct.pack("<II", width, height))
    digest.update(pixels)
    return digest.digest()


def _file_bytes(source: Source) -> bytes | None:
    """The file's bytes, which the caller can no longer change. None if the source is no file."""
    if isinstance(source, str | os.PathLike):
        source = _read_file(source)
    if not isinstance(source, bytes | bytearray | memoryview):
        return None
    check_file_size(memoryview(source).nbytes)
    return bytes(source)


def _read_file(path: "str | os.PathLike[str]") -> bytes:
    if isinstance(path, str) and path.startswith(("http://", "https://", "data:")):
        raise ValueError(f"{path!r:.60} is a URL, which Image does not open; give it the bytes")
    with open(path, "rb") as file:
        check_file_size(os.fstat(file.fileno()).st_size)
        return file.read(MAX_FILE + 1)  # a device or a pipe reports no size, and may never end


def _open(file: bytes) -> "PIL.Image.Image":
    with needs_extra("image", "Reading a picture"):
        from pyllama.core.media.decoding import open_file
    return open_file(file)


def _checked_size(picture: Any) -> tuple[int, int]:
    """The width and the height of an array or a PIL image. Anything else is refused."""
    if isinstance(picture, np.ndarray):
        if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[2] != 3:
            raise ValueError(
                "an array must be uint8 RGB of the shape (height, width, 3), not "
                f"{picture.dtype} of the shape {picture.shape}; convert it, or give a PIL image"
            )
        height, width, _ = picture.shape
    # Pillow may not be installed. Whoever has a PIL image has imported it already.
    elif (pillow := sys.modules.get("PIL.Image")) and isinstance(picture, pillow.Image):
        width, height = picture.size
    else:
        raise TypeError(
            "an Image is made from a path, the bytes of a file, a PIL image or an RGB array, "
            f"not {type(picture).__name__}"
        )
    if width < 1 or height < 1:
        raise ValueError(f"the picture is empty: it has {width} x {height} pixels")
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"the picture has {width} x {height} pixels, past the limit of {MAX_PIXELS}; "
            "scale it down"
        )
    return width, height


def _unpack(picture: Any, may_change: bool) -> tuple[int, int, bytes]:
    """The width, the height and the RGB pixels of an array or a PIL image."""
    if isinstance(picture, np.ndarray):
        return picture.shape[1], picture.shape[0], picture.tobytes()
    with needs_extra("image", "Reading a picture"):
        from pyllama.core.media.decoding import decode
    return decode(picture, may_change)
