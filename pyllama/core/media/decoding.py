"""From a file or a PIL image to the RGB pixels that a viewer would show.

Only this module imports Pillow, so that an `Image` can be made from an array without it.
"""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
import PIL.Image
from PIL import (  # noqa: F401  (importing a plugin registers its format)
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    ImageOps,
    JpegImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)
from PIL.Image import Image

# Pillow knows many more formats. But some of those start other programs, and some decode the
# pixels before their number can be checked.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF", "PPM")


def open_file(data: bytes) -> Image:
    """Read only the header, so that the caller can check the size before anything is decoded.

    `PIL.Image.open` would do the same, but it warns about a huge picture, or refuses it in words
    of its own.
    """
    for name in _FORMATS:
        factory, accepts = PIL.Image.OPEN[name]
        if accepts and (verdict := accepts(data[:16])):
            if isinstance(verdict, str):  # this build of Pillow lacks the codec, and says so
                raise ValueError(f"{verdict}; convert the picture to JPEG or PNG")
            with _damage_reported():
                return factory(io.BytesIO(data), "")
    raise ValueError(
        f"this is not a picture in one of the formats {', '.join(_FORMATS)}; convert it to one"
    )


def decode(source: Image, may_change: bool) -> tuple[int, int, bytes]:
    """The width, the height and the RGB pixels. `may_change` spares a copy of `source`."""
    with _damage_reported():
        source.load()
        picture = source if may_change else source.copy()
        # A viewer shows a picture whose EXIF data is damaged, so we do too. Pillow may also fail
        # when it writes that data back, and `in_place` has turned the pixels by then.
        with contextlib.suppress(Exception):
            ImageOps.exif_transpose(picture, in_place=True)
        shown = _on_white(_in_eight_bits(picture), picture.info.get("icc_profile"))
        return shown.width, shown.height, shown.tobytes()


@contextlib.contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's formats has errors of its own
        raise ValueError(f"the picture cannot be read; it may be damaged: {error}") from error


def _in_eight_bits(picture: Image) -> Image:
    """Scale a grey picture of 16 or 32 bits down to 8. Pillow would clip it, mostly to white.

    The mode does not give the range of the values. Floats up to 1 are taken as fractions of white,
    and 32-bit integers past 255 as 16-bit values.
    """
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
    """The picture in sRGB, with white behind its transparent parts."""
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

        # Like a viewer, ignore a profile that is damaged, or is for another colour space.
        with contextlib.suppress(ImageCms.PyCMSError, OSError):
            given = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, given, srgb, outputMode="RGB") or picture
    return picture if picture.mode == "RGB" else picture.convert("RGB")
