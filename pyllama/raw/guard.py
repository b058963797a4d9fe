"""The Python half of the guard: where its errors and logs go, and what exit and fork do."""

import atexit
import builtins
import logging
import threading

from pyllama import errors
from pyllama._support.exit import wait_for_calls
from pyllama._support.logs import logger
from pyllama._support.system.fork import at_fork
from pyllama.raw.load import lib

_log = logger.getChild("llama")
_LEVELS = {
    lib.GGML_LOG_LEVEL_DEBUG: logging.DEBUG,
    lib.GGML_LOG_LEVEL_WARN: logging.WARNING,
    lib.GGML_LOG_LEVEL_ERROR: logging.ERROR,
}
_ERROR_TYPES = vars(builtins) | vars(errors)


def _log_line(level: int, line: bytes) -> None:
    _log.log(_LEVELS.get(level, logging.INFO), "%s", line.decode(errors="replace"))


class _ExitHook:
    """Stops other threads' native calls after the last `atexit` handler has run.

    If they were stopped any earlier, a handler that waits for one of those threads would hang.
    `atexit` has no way to run a handler last, but it releases its handlers only after it has called
    them all. So being called only arms this hook, and it acts in `__del__`.
    """

    armed = False

    def __call__(self) -> None:
        self.armed = True

    def __del__(self) -> None:
        if self.armed:
            wait_for_calls()  # users' callbacks come first, as they may make native calls
            lib.pyllama_begin_exit()


def install() -> None:
    find_error_type = _ERROR_TYPES.__getitem__
    main_ident = threading.main_thread().ident or 0
    lib.pyllama_install_guard(id(find_error_type), id(_log_line), main_ident)
    atexit.register(_ExitHook())
    # End this thread's OpenMP workers before a fork. With GNU OpenMP, the child would otherwise
    # wait for workers that only the parent has.
    at_fork(before=lib.pyllama_release_team)
