"""How the generator fails."""

from pyllama.errors import Error


class BindgenError(Error):
    """A file is missing, the libraries do not match the headers, or a header is not C."""


class InexpressibleError(Exception):
    """One declaration cannot be bound. The parser turns this into an `Omission`."""
