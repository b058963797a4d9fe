"""Carries an exception from a Python callback, through C, to the caller of the checked function.

1. The program calls `lib.llama_decode`, which is a wrapper from `checks.py`.
2. C calls the program's callback, which raises. The back end catches that and calls `defer`.
3. `defer` finds the wrapper's frame on the stack, and stores the exception under it.
4. C is given a harmless result in the place of the callback's, and goes on until it returns.
5. The wrapper finds the exception in `pending`, and raises it.
"""

import sys
from types import FrameType

# The first exception of each checked call that is still in C, by the frame of its wrapper.
pending: dict[FrameType, BaseException] = {}


def defer(error: BaseException, caller: FrameType | None, maker: int) -> bool:
    """Keep `error` for the checked call that is in C. Returns False if there is none.

    `caller` is the frame that entered C. It is None on a thread that C started. The call is then
    taken to be on the thread that made the callback (`maker`), or else on any thread.
    """
    frames = sys._current_frames() if caller is None else {maker: caller}  # noqa: SLF001
    for frame in (frames.get(maker), *frames.values()):
        while frame and frame.f_globals.get("__name__", "").startswith(_OURS):
            if frame.f_code.co_qualname == "Checks.wrap.<locals>.checked":
                pending.setdefault(frame, error)
                return True
            frame = frame.f_back
    return False


_OURS = "pyllama.checked.", "pyllama.ownership."
