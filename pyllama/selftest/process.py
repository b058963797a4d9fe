"""What happens to a whole process: Ctrl-C, fork and exit."""

import faulthandler
import gc
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import traceback
import warnings
from random import Random

from pyllama import ClosedError, ForkError, Mutex
from pyllama.selftest.base import refused, some_tokens
from pyllama.selftest.completions import Pending
from pyllama.selftest.core import Core
from pyllama.selftest.decoder import Decoder
from pyllama.selftest.engine import Serving
from pyllama.selftest.oracle import check_logits, expect
from pyllama.selftest.sessions import Sessions
from pyllama.selftest.signals import allow_dropped_interrupts, until_interrupted
from pyllama.stores import DirectoryStore
from pyllama.testing import Actor, operation

_CHILD_PATIENCE = 45  # seconds
_FORK_LOCK = threading.Lock()  # filelock refuses a fork while another thread is in one
_EXIT = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from pyllama.selftest.exiting import left_open; "
    "kept = left_open(*sys.argv[1:3])"
)


class Process(Core, Sessions, Serving):
    def __init__(self) -> None:
        super().__init__()
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # with threads running
        allow_dropped_interrupts()
        self._stores = self._store, DirectoryStore(self._path.parent / "store", 1000)
        self._own_session = self._session(32)
        self._own_mutex = Mutex(self._with_model(Decoder))

    @operation(weight=1)
    async def interrupt(self, random: Random) -> None:
        """Interrupt a call on the main thread, and check from another that it left no lock held.

        The exception is kept alive during the check, as a REPL would keep it. The method is async
        so that `stress` runs it on the main thread, which alone runs signal handlers.
        """
        session = self._own_session
        mutex, store = self._own_mutex, random.choice(self._stores)
        prompts = [some_tokens(random, 6) for _ in range(2)]

        def borrow() -> None:
            with mutex.lock() as decoder, decoder.ctx.pointer():
                pass

        def converse() -> None:
            for prompt in prompts:
                session.set_context(prompt)

        def keep() -> None:
            store.put("interrupted", b"whole")
            store.delete("interrupted")

        def check() -> None:
            with mutex.lock(0) as decoder:
                decoder.decode(random)
            check_logits(session.logits(), session.tokens)
            store.put("interrupted", b"whole")

        session.set_context(prompts[0])
        action = random.choice([borrow, converse, keep, lambda: session.tokens])
        # A collection would run the finalizers of other threads' objects on this thread, and
        # the interrupt could land in one of those.
        gc.disable()
        kept = until_interrupted(action, random.uniform(1e-5, 1e-3))
        gc.enable()
        expect(session.tokens in prompts, True, "whether the tokens are one of the prompts")
        with Actor() as other:
            other.do(check)
        del kept

    def fork(self, random: Random) -> None:
        with _FORK_LOCK:
            pid = os.fork()
        if pid:
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            expect(status, 0, f"a forked child's exit status ({-signal.SIGALRM} is a hang)")
            return
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            faulthandler.register(signal.SIGALRM, chain=True)
            signal.alarm(_CHILD_PATIENCE)
            self._in_forked_child(random)
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)

    # Free-threaded Python can leave one of its own locks held in the child, whatever we do.
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        operation(weight=0.2)(fork)

    def _in_forked_child(self, random: Random) -> None:
        refused(random.choice(self._mutexes).lock().__enter__, "an inherited mutex", ForkError)
        refused(random.choice(self._shared).save, "an inherited session", ForkError)
        refused(lambda: self._engine.submit([1]), "an inherited engine", ForkError, ClosedError)
        refused(
            random.choice(self._published).check, "an inherited context", ForkError, ClosedError
        )
        random.choice(self._mutexes).close()
        random.choice(self._shared).close()
        self._engine.close()
        for store in self._stores:
            store.put("forked", b"whole")
            expect(store.get("forked"), b"whole", "what a forked child stored")
        with Decoder(self._model) as decoder:
            decoder.sample(random)
            decoder.edit(random)
        with self._session(8) as session:
            session.advance(prompt := some_tokens(random, 4))
            self._check(Pending(session.complete(3), session, 3, lambda _: prompt))

    @operation(weight=0.04)
    def exit(self, random: Random) -> None:
        command = [sys.executable, "-X", "faulthandler", "-c", _EXIT, str(self._path)]
        command += [str(random.getrandbits(32)), *sys.path]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=_CHILD_PATIENCE)
        expect((ended.returncode, ended.stderr), (0, ""), "the status and errors of an exit")
