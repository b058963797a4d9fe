"""A request inside the engine."""

import enum
import hashlib

from pyllama.core.context.pages import Saved
from pyllama.core.model.adapter import AdapterSet
from pyllama.generation.generation import Generation

SHORT_PROMPT = 256
"""The most tokens that a job may have to prefill, and still be urgent."""


class JobState(enum.Enum):
    """Where a job is on its way. Only the engine's thread changes it, through `Job.move_to`.

        WAITING_FOR_STORE <--> WAITING <--> WAITING_FOR_PICTURES
                                  |
                                  v
                              ADMITTED ---> RUNNING
                                ^   |          |
                                |   v          |
                              PREEMPTED <------+

    A job starts as WAITING, and can go from any state to FINISHED. ADMITTED and RUNNING jobs are
    in `Scheduler.running`. All other unfinished jobs are in `Scheduler.waiting`, except for
    PREEMPTED ones that are too far ahead of their readers, which are in `Scheduler.paused`.

    A job that needs both the store and its pictures waits for the store first, because a stored
    prefix brings the embeddings of its pictures with it.
    """

    WAITING = enum.auto()
    """It can be admitted as soon as there is a sequence and enough of the cache for it."""
    WAITING_FOR_STORE = enum.auto()
    """The store may have more of its prompt than is at hand. `Lookups` ends this wait."""
    WAITING_FOR_PICTURES = enum.auto()
    """Its pictures are being encoded. `PictureEncoder` ends this wait."""
    ADMITTED = enum.auto()
    """It has been given a sequence, and has not been in a batch since."""
    RUNNING = enum.auto()
    """It is prefilling its prompt or decoding its answer."""
    PREEMPTED = enum.auto()
    """It had to make way, and waits to be admitted again. `EngineStats` calls it parked."""
    FINISHED = enum.auto()


_TRANSITIONS = {
    JobState.WAITING: {
        JobState.WAITING_FOR_STORE,
        JobState.WAITING_FOR_PICTURES,
        JobState.ADMITTED,
    },
    JobState.WAITING_FOR_STORE: {JobState.WAITING},
    JobState.WAITING_FOR_PICTURES: {JobState.WAITING},
    JobState.ADMITTED: {JobState.RUNNING, JobState.PREEMPTED},
    JobState.RUNNING: {JobState.PREEMPTED},
    JobState.PREEMPTED: {JobState.ADMITTED},
    JobState.FINISHED: set(),
}


class CachedText:
    """Tokens that `CacheManager` can give a sequence."""

    def __init__(self, tokens: list[int], adapters: AdapterSet, scope: bytes) -> None:
        self.tokens, self.adapters = tokens, adapters
        self.fingerprint = adapters.fingerprint
        """A hash of the model and the adapters. Only equal ones can share a batch."""
        self.scope = scope
        """The fingerprint, and a hash of any salt. Only equal ones can share a cache."""
        self.seq: int | None = None
        """Its sequence. A preempted job keeps this until that sequence is evicted."""
        self.fetched = Saved()
        """What the store had for it, until it is admitted."""
        self.likely_branch = 0
        """The length at which later texts are likely to part from it, or 0 if that is not known."""

    @property
    def reusable(self) -> int:
        """How many of the tokens, from the first, may be taken from a cache."""
        return len(self.tokens)


class Job(CachedText):
    """A `Generation`, and what the engine knows about it. Times are by `time.monotonic()`.

    `tokens` is the generation's own list, which grows.
    """

    def __init__(
        self,
        generation: Generation,
        adapters: AdapterSet,
        group: object,
        salt: str | None = None,
        conversation: str | None = None,
    ) -> None:
        scope = adapters.fingerprint
        if salt is not None:
            scope += hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
        super().__init__(generation.tokens, adapters, scope)
        self.generation, self.conversation = generation, conversation
        self.submitted = generation.stopwatch.submitted
        self.group = group
        """Any object. Jobs that have the same one share the engine as if they were one user."""
        self.state = JobState.WAITING
        self.expects_next_turn = False
        """Whether the engine should read ahead for it, once it has its answer."""
        self.is_urgent = False
        """True for a short prompt that came by itself, until its first token."""
        self.awaited_prefix: tuple[Job, int] | None = None
        """It waits until that other job has so many tokens cached, in order to share them."""
        self.admitted = 0.0
        """When it was last admitted."""
        self.slice_start: float | None = None
        """When its time slice starts. None from its admission until it samples a token."""

    @property
    def reusable(self) -> int:
        return self.generation.reusable

    def start_streaming(self, now: float) -> None:
        """If it had to compute its cache again, it streams for as long before its slice starts.

        Otherwise a long answer that loses its cache at each preemption would mostly recompute it.
        """
        has_resumed = len(self.tokens) > self.generation.prompt_length
        self.slice_start = now + (now - self.admitted if has_resumed else 0)
        self.is_urgent = False

    def move_to(self, state: JobState) -> None:
        allowed = state is JobState.FINISHED or state in _TRANSITIONS[self.state]
        assert allowed, f"a job cannot go from {self.state.name} to {state.name}"
        self.state = state
