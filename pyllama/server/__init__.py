"""OpenAI's and Anthropic's HTTP APIs on an `Engine` (docs/server.md)."""

from typing import TYPE_CHECKING

from pyllama._support.extras import needs_extra

__all__ = ["create_app"]

if TYPE_CHECKING:
    from pyllama.server.app import create_app
else:

    def __getattr__(name):  # on first use, so that a missing extra gives a helpful error
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with needs_extra("server", "pyllama.server"):
            from pyllama.server.app import create_app
        return create_app
