"""How large a picture may be."""

MAX_PIXELS = 2**26  # takes a phone's 64 megapixels, and stays under the count that Pillow warns of
MAX_FILE = 2**28


def check_pixels(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise ValueError(f"the picture is empty: it has {width} x {height} pixels")
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"the picture has {width} x {height} pixels, past the limit of {MAX_PIXELS}; "
            "scale it down"
        )


def check_file_size(size: int) -> None:
    if size > MAX_FILE:
        raise ValueError(f"the picture is past the limit of {MAX_FILE} bytes; scale it down")
