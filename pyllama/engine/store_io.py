"""Named conversations in a store, read and written off the engine's thread."""

import hashlib
import threading
from collections.abc import Callable

from pyllama._support.exit import exit_waits_for
from pyllama._support.logs import logger
from pyllama._support.threads import Workers
from pyllama.core.context.state import State, relabelled
from pyllama.core.model.fingerprint import Fingerprint
from pyllama.stores import Store

READERS = 4
MAX_PENDING_BYTES = 512 << 20
CLOSE_PATIENCE = 30.0  # seconds that closing waits for a write to succeed

_log = logger.getChild("engine")


def store_key(fingerprint: bytes, conversation: str) -> str:
    """This is part of the stored format. The name is hashed so that no store has to escape it."""
    name = hashlib.sha256(conversation.encode(errors="surrogatepass")).hexdigest()
    return f"{fingerprint.hex()}-{name}"


def _is_oversized(state: State) -> bool:
    """One such state may be pending beside the others, and is not counted in their bytes."""
    return state.size > MAX_PENDING_BYTES


class StoreIO:
    """Calls a store on worker threads, and turns its failures into warnings."""

    def __init__(self, store: Store) -> None:
        self.writes = 0
        self.errors = 0
        self._store = store
        self._readers = Workers("pyllama-store-read", READERS)
        self._writer = Workers("pyllama-store-write")
        self._changed = threading.Condition()
        # The states still to be written, oldest first. A later turn replaces an earlier one.
        self._pending: dict[str, State] = {}
        self._pending_bytes = 0
        self._writing = False

    def read(
        self,
        key: str,
        fingerprint: Fingerprint,
        wanted: Callable[[], bool],
        done: Callable[[State | None, bool], object],
    ) -> None:
        """Read in the background, and call `done(state, failed)`. A missing entry is no failure.

        A read can wait long for a thread. If `wanted()` is false by then, the store is not asked,
        and that counts as failed, since it does not show that the store works.
        """

        def read_now() -> None:
            with self._changed:
                state = self._pending.get(key)
            failed = state is None
            try:
                if state is None and wanted():
                    state, failed = self._get(key, fingerprint), False
            except BaseException as error:
                self.warn("cannot read a conversation, so it is decoded again", error)
            done(state, failed)

        try:
            self._readers.start(read_now)
        except RuntimeError as error:
            self.warn("has no thread to read with", error)
            done(None, True)

    def write(self, key: str, state: State) -> None:
        """Write in the background. If the store is far behind, older writes are dropped."""
        with self._changed:
            self._forget(key)
            dropped = self._drop_oldest(state)
            self._pending[key] = state
            self._pending_bytes += 0 if _is_oversized(state) else state.size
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
            lost = len(self._pending)
            self._pending.clear()
        if lost:
            self.warn("does not answer", f"{lost} conversations were not written")

    def warn(self, trouble: str, cause: object) -> None:
        with self._changed:
            self.errors += 1
        # The formatting is left to `logging`, which survives an error whose `repr` fails.
        form = "the store %s: %s" if isinstance(cause, str) else "the store %s: %r"
        _log.warning(form, trouble, cause)

    def _get(self, key: str, fingerprint: Fingerprint) -> State | None:
        """The entry, or else the one that an earlier release stored under a sampled fingerprint."""
        data = exit_waits_for(self._store.get, key)
        if data is None and fingerprint.sampled != fingerprint.whole:
            old_key = key.replace(fingerprint.whole.hex(), fingerprint.sampled.hex(), 1)
            data = exit_waits_for(self._store.get, old_key)
        if data is None:
            return None
        return relabelled(State.from_bytes(data), fingerprint.sampled, fingerprint.whole)

    def _drop_oldest(self, new: State) -> int:
        """Drop the oldest pending writes until the new one fits, and return how many went.

        No amount of dropping makes room for a state that is past the limit by itself. One such
        state may wait beside the others, so it displaces only an earlier one of its kind.
        """
        dropped = 0
        for key, state in list(self._pending.items()):
            if self._pending_bytes + new.size <= MAX_PENDING_BYTES:
                break
            if _is_oversized(state) == _is_oversized(new):
                self._forget(key)
                dropped += 1
        return dropped

    def _forget(self, key: str) -> None:
        if (state := self._pending.pop(key, None)) and not _is_oversized(state):
            self._pending_bytes -= state.size

    def _write_all(self) -> None:
        while True:
            with self._changed:
                if not self._pending:
                    self._writing = False
                    self._changed.notify_all()
                    return
                key, state = next(iter(self._pending.items()))
            try:
                exit_waits_for(self._store.put, key, state.to_bytes())
                self.writes += 1
            except BaseException as error:
                self.warn("cannot write a conversation", error)
            with self._changed:
                # The state stayed pending during the `put`, or a read in that time would have found
                # it neither here nor in the store. A later turn may have replaced it meanwhile.
                if self._pending.get(key) is state:
                    self._forget(key)
