"""A list of tokens with pictures that the second release pickled names this module."""

from pyllama.core.media.chunks import MediaChunk, MediaToken, Shape

__all__ = ["MediaChunk", "MediaToken", "Shape"]
