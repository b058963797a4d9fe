"""From a file or a PIL image to the RGB pixels that a viewer would show."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
import PIL.Image
from PIL import (  # noqa: F401  (each registers its format)
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    JpegImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)
from PIL.ExifTags import Base
from PIL.Image import Image, Transpose

from pyllama.core.media.limits import check_pixels

# Pillow knows many more. Some start other programs, and some decode before their size is known.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF", "PPM")
_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}


def decode(source: bytes | Image) -> tuple[int, int, bytes]:
    """The width, the height and the pixels. A PIL image is left as it is."""
    picture = _open(source) if isinstance(source, bytes) else source
    check_pixels(*picture.size)
    with _damage_reported():
        picture.load()
        shown = _on_white(_in_eight_bits(picture), picture.info.get("icc_profile"))
        if (turn := _turn(picture)) is not None:
            shown = shown.transpose(turn)
        return shown.width, shown.height, shown.tobytes()


@contextlib.contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's formats has errors of its own
        raise ValueError(f"the picture cannot be read; it may be damaged: {error}") from error


def _open(data: bytes) -> Image:
    """Only the header is read. PIL.Image.open would warn of a size that is to be refused."""
    for name in _FORMATS:
        factory, accepts = PIL.Image.OPEN[name]
        if accepts and (verdict := accepts(data[:16])):
            if isinstance(verdict, str):  # this build of Pillow lacks the codec
                raise ValueError(f"{verdict}; convert the picture to JPEG or PNG")
            with _damage_reported():
                return factory(io.BytesIO(data), "")
    raise ValueError(
        f"this is not a picture in one of the formats {', '.join(_FORMATS)}; convert it to one"
    )


def _turn(picture: Image) -> Transpose | None:
    try:
        return _UPRIGHT.get(picture.getexif().get(Base.Orientation, 1))
    except Exception:  # a viewer shows a picture whose EXIF data is damaged
        return None


def _in_eight_bits(picture: Image) -> Image:
    """Pillow would clip deep grey to white, where it has to be scaled."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    deep = np.asarray(picture)
    if picture.mode == "F":
        levels = np.rint(np.nan_to_num(deep).clip(0, 1) * 255) if np.nanmax(deep) <= 1 else deep
    else:
        levels = deep if picture.mode == "I" and deep.max() <= 255 else deep >> 8
    grey = np.nan_to_num(levels).clip(0, 255).astype(np.uint8)
    if isinstance(clear := picture.info.get("transparency"), int):
        grey[deep == clear] = 255
    return PIL.Image.fromarray(grey)


def _on_white(picture: Image, profile: bytes | None) -> Image:
    if not picture.has_transparency_data:
        return _in_srgb(picture, profile)
    is_grey = picture.mode in ("1", "L", "LA", "La")
    layers = picture.convert("LA" if is_grey else "RGBA")
    shown = PIL.Image.new("RGB", picture.size, "white")
    colours = _in_srgb(layers.convert("L" if is_grey else "RGB"), profile)
    shown.paste(colours, mask=layers.getchannel("A"))
    return shown


def _in_srgb(picture: Image, profile: bytes | None) -> Image:
    if picture.mode not in ("RGB", "L", "CMYK"):
        picture = picture.convert("RGB")
    if profile:
        from PIL import ImageCms

        # A viewer also ignores a profile that is damaged, or is for other colours.
        with contextlib.suppress(ImageCms.PyCMSError, OSError):
            given = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, given, srgb, outputMode="RGB") or picture
    return picture if picture.mode == "RGB" else picture.convert("RGB")
