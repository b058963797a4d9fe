import copy
import io
import pickle
import struct
import subprocess
import sys
import warnings
import zlib

import numpy as np
import PIL.Image
import pytest
from PIL import ImageCms

from pyllama import Image
from pyllama.core.media.image import pixels_of

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)


def pixels(image):
    return np.frombuffer(pixels_of(image), np.uint8).reshape(image.height, image.width, 3)


def saved(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def two_colours(mode, left, right):
    picture = PIL.Image.new(mode, (32, 16), right)
    picture.paste(PIL.Image.new(mode, (16, 16), left))
    return picture


def assert_two_colours(image, left, right):
    assert (image.width, image.height) == (32, 16)
    np.testing.assert_allclose(pixels(image)[8, [4, 28]].astype(int), [left, right], atol=4)


def test_every_kind_of_source_gives_the_same_picture(tmp_path):
    picture, path = PIL.Image.fromarray(NOISE), tmp_path / "noise.png"
    picture.save(path)
    data, image = path.read_bytes(), Image(NOISE)
    sources = [path, str(path), data, bytearray(data), memoryview(data), picture, image]
    assert {Image(each) for each in [*sources, np.asfortranarray(NOISE)]} == {image}
    assert (image.width, image.height) == (64, 48) and (pixels(image) == NOISE).all()
    assert pickle.loads(pickle.dumps(image)) == copy.deepcopy(image) == image


def test_it_is_known_by_size_and_pixels_and_never_changes():
    array = NOISE.copy()
    image = Image(array)
    array[-1, -1, -1] ^= 1
    assert image == Image(NOISE) != Image(array)
    assert image != Image(NOISE.reshape(64, 48, 3))
    with pytest.raises(AttributeError):
        image.width = 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF", "PPM"])
def test_each_format_is_read_and_refused_when_cut_short(kind):
    assert_two_colours(Image(saved(two_colours("RGB", RED, BLUE), kind)), RED, BLUE)
    data = saved(PIL.Image.fromarray(NOISE), kind)
    for size in (20, len(data) // 2):
        with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="damaged"):
            Image(data[:size])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize(("orientation", "quarters"), [(3, 2), (6, 1), (8, 3)])
def test_a_photo_is_turned_upright(kind, orientation, quarters):
    stored = PIL.Image.fromarray(np.rot90(np.asarray(two_colours("RGB", RED, BLUE)), quarters))
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    data = saved(stored, kind, exif=exif)
    assert_two_colours(Image(data), RED, BLUE)
    assert Image(PIL.Image.open(io.BytesIO(data))) == Image(data)


def test_damaged_exif_data_is_no_error():
    picture = two_colours("RGB", RED, BLUE)
    assert_two_colours(Image(saved(picture, "PNG", exif=b"Exif\0\0nonsense")), RED, BLUE)
    # The orientation is 3, upside down. The next tag holds text, where a number belongs.
    tags = struct.pack("<HHIIHHI4sI", 0x0112, 3, 1, 3, 0x011A, 2, 2, b"x", 0)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags
    assert_two_colours(Image(saved(picture, "PNG", exif=exif)), BLUE, RED)


def test_a_pil_image_is_not_turned_itself():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    given = PIL.Image.open(io.BytesIO(saved(two_colours("RGB", RED, BLUE), "JPEG", exif=exif)))
    assert (Image(given).width, given.width, given.getexif()[0x0112]) == (16, 32, 6)


def test_what_is_transparent_is_white():
    rgba = two_colours("RGBA", (0, 0, 0, 0), (255, 0, 0, 128))
    assert_two_colours(Image(saved(rgba, "PNG")), WHITE, (255, 127, 127))
    assert_two_colours(Image(rgba.convert("RGBa")), WHITE, (255, 127, 127))
    assert_two_colours(Image(saved(two_colours("LA", (0, 0), (9, 255)), "PNG")), WHITE, (9, 9, 9))
    assert_two_colours(
        Image(saved(two_colours("RGB", RED, BLUE), "PNG", transparency=RED)), WHITE, BLUE
    )
    assert_two_colours(
        Image(saved(two_colours("L", 3, 90), "PNG", transparency=3)), WHITE, (90,) * 3
    )
    palette = two_colours("P", 0, 1)
    palette.putpalette([*RED, *BLUE])
    for kind in ("PNG", "GIF"):
        assert_two_colours(Image(saved(palette, kind, transparency=0)), WHITE, BLUE)


def test_grey_and_cmyk_keep_their_look():
    dark, light = (64,) * 3, (192,) * 3
    assert_two_colours(Image(saved(two_colours("L", 64, 192), "JPEG")), dark, light)
    deep = two_colours("I;16", 64 * 257, 192 * 257)
    for kind in ("PNG", "TIFF", "PPM"):
        assert_two_colours(Image(saved(deep, kind)), dark, light)
    assert_two_colours(Image(saved(deep, "PNG", transparency=64 * 257)), WHITE, light)
    assert_two_colours(Image(saved(two_colours("F", 0.25, 0.75), "TIFF")), dark, light)
    inks = two_colours("CMYK", (0, 255, 255, 0), (255, 255, 0, 0))
    assert_two_colours(Image(saved(inks, "JPEG")), RED, BLUE)


def test_a_colour_profile_is_applied_unless_it_is_damaged():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    for mode in ("RGB", "RGBA", "P"):
        picture = two_colours("RGB", RED, BLUE).convert(mode)
        assert_two_colours(Image(saved(picture, "PNG", icc_profile=swapped)), BLUE, RED)
        assert_two_colours(Image(saved(picture, "PNG", icc_profile=b"nonsense")), RED, BLUE)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(kind):
    later = [two_colours("RGB", BLUE, RED)]
    data = saved(two_colours("RGB", RED, BLUE), kind, save_all=True, append_images=later)
    assert_two_colours(Image(data), RED, BLUE)


@pytest.mark.parametrize("side", [8193, 10_000, 100_000])
def test_too_many_pixels_are_refused_by_the_header_alone(side):
    data = saved(PIL.Image.new("1", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    data = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    with warnings.catch_warnings(action="error"), pytest.raises(ValueError, match="67108864"):
        Image(data)


def test_what_is_no_picture_is_refused(tmp_path):
    for data in (b"", b"words", saved(two_colours("RGB", RED, BLUE), "EPS")):
        with pytest.raises(ValueError, match="not a picture in one of the formats JPEG"):
            Image(data)
    for array in (NOISE[..., 0], NOISE / 255, NOISE[:0], NOISE[..., :2]):
        with pytest.raises(ValueError, match=r"uint8 RGB|empty"):
            Image(array)
    with pytest.raises(ValueError, match="is a URL"):
        Image("https://example.invalid/cat.png")
    with pytest.raises(FileNotFoundError):
        Image(tmp_path / "absent.png")
    with pytest.raises(TypeError, match="not int"):
        Image(3)


def test_only_decoding_needs_pillow():
    program = (
        "import sys; sys.modules['PIL'] = None; import numpy, pyllama\n"
        "print(pyllama.Image(numpy.zeros((2, 3, 3), 'uint8')).width); pyllama.Image(b'x')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "3\n" and 'pip install ".[image]"' in done.stderr
