import contextlib
import gc


@contextlib.contextmanager
def no_collector():
    """So that whatever is caught in a reference cycle stays alive."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
