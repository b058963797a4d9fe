"""Reading and writing the store off the engine's thread. Its failures become warnings."""

import threading
from collections.abc import Callable

from pyllama._support.block import holding
from pyllama._support.logs import logger
from pyllama._support.threads import Workers
from pyllama.core.context.pages import Saved
from pyllama.engine.parking import Holds
from pyllama.engine.stored import StoredPrefixes, Text
from pyllama.stores import Store

READERS = 4
MAX_PENDING = 256  # texts. Those that share all their pages still have a list of tokens each.
MIN_PENDING_BYTES = 512 << 20
CLOSE_PATIENCE = 30.0  # seconds that closing waits for a write to succeed

_log = logger.getChild("engine")


class StoreIO:
    """`layout` is a hash of the settings that decide which bytes are cached for given tokens."""

    def __init__(self, store: Store, layout: bytes, needs_snapshots: bool) -> None:
        self.writes = 0
        self.errors = 0
        self.prefixes = StoredPrefixes(store, needs_snapshots, self.warn)
        self._layout = layout
        self._readers = Workers("pyllama-store-read", READERS)
        self._writer = Workers("pyllama-store-write")
        self._changed = threading.Condition()
        self._pending = Holds[Text]()  # the texts still to be written, oldest first
        self._writing = False

    @property
    def has_backlog(self) -> bool:
        """Whether reads are waiting for a thread."""
        return self._readers.has_backlog

    def text(self, scope: bytes, tokens: list[int]) -> Text:
        return Text.of_tokens(scope + self._layout, tokens)

    def read(self, read: Callable[[], Saved], done: Callable[[Saved], object]) -> None:
        """Call `read` in the background, and then `done` with what it found."""

        def read_now() -> None:
            saved = Saved()
            try:
                saved = read()
            except BaseException as error:
                self.warn("cannot be read, so a prompt is decoded again", error)
            done(saved)

        try:
            self._readers.start(read_now)
        except RuntimeError as error:
            self.warn("has no thread to read with", error)
            done(Saved())

    def write(self, text: Text, saved: Saved, max_bytes: int) -> None:
        """Write in the background. If the store is far behind, older writes are dropped.

        The writes that wait may hold `max_bytes`, and the newest is kept in any case. Most of what
        they hold is also parked, and so takes no more memory.
        """
        dropped, pending = 0, self._pending
        with holding(self._changed):
            pending.add(text, saved)
            while len(pending.by_holder) > (
                MAX_PENDING if pending.bytes <= max(max_bytes, MIN_PENDING_BYTES) else 1
            ):
                pending.remove(next(iter(pending.by_holder)))
                dropped += 1
            if not self._writing:
                self._writer.start(self._write_all)
                self._writing = True
        if dropped:
            self.warn("is behind with its writes", f"{dropped} dropped")

    def flush(self) -> None:
        """Wait for the pending writes, for as long as one succeeds in each `CLOSE_PATIENCE`."""
        with self._changed:
            written = None
            while self._writing and written != self.writes:
                written = self.writes
                self._changed.wait_for(lambda: not self._writing, CLOSE_PATIENCE)
            lost = len(self._pending.by_holder) + self._writing
            self._pending = Holds()
        if lost:
            self.warn("does not answer", f"{lost} texts were not written")

    def warn(self, trouble: str, cause: object) -> None:
        with self._changed:
            self.errors += 1
        # The formatting is left to `logging`, which survives an error whose `repr` fails.
        form = "the store %s: %s" if isinstance(cause, str) else "the store %s: %r"
        _log.warning(form, trouble, cause)

    def _write_all(self) -> None:
        while True:
            with self._changed:
                if not self._pending.by_holder:
                    self._writing = False
                    self._changed.notify_all()
                    return
                text, saved = next(iter(self._pending.by_holder.items()))
                self._pending.remove(text)
            try:
                self.prefixes.write(text, saved)
                self.writes += 1
            except BaseException as error:
                self.warn("cannot be written to", error)
