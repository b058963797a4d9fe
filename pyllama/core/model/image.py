"""A list of tokens with pictures that the second release pickled names this module."""

from pyllama.core.media.image import Image as Image
