"""The embedder's thread, which owns the context and computes one batch after another.

Callers share no lock with it. They put jobs into its inbox and set flags, so a Ctrl-C, a signal
handler or a finalizer on a caller's thread can never leave it waiting.
"""

import itertools
import queue
import threading
import time
from functools import partial
from typing import NamedTuple

import numpy as np

from pyllama._support.failures import detached
from pyllama._support.faults import lasting_fault
from pyllama.core.context.abort import Abort
from pyllama.core.context.context import Context, embedding_tokenizer, ranks
from pyllama.core.context.embeddings import Tokenized, scale_to_unit_length
from pyllama.core.model.model import native_model
from pyllama.core.system import release_threads
from pyllama.embedder.schedule import BatchSize, Job, Rows, Schedule, count_tokens
from pyllama.errors import AbortedError, ClosedError
from pyllama.generation.stream import Producer

# A batch has at most as many tokens as `Context.embed` would pack into one call, so cutting a job
# costs no speed. On a CPU, a large model gets smaller batches, which take about a second.
_MOST_TOKENS, _FEWEST_TOKENS = 512, 64
_PARAMETERS_TIMES_TOKENS_PER_THREAD_SECOND = 2 * 10**10
# After this long with no job, llama.cpp's worker threads end, since they slow other contexts down.
_IDLE_SECONDS = 0.05


def closed_error() -> ClosedError:
    return ClosedError("this Embedder is closed; make a new one")


class _Running(NamedTuple):
    jobs: list[Job]
    abort: Abort


class Runner:
    """Takes over the context. Any thread may call `submit`, `cancel` and `stop`."""

    def __init__(self, context: Context) -> None:
        self.tokenizer, self.ranks = embedding_tokenizer(context), ranks(context)
        self.batch_size = _batch_size(context)
        self.producer = Producer()
        self.fault: BaseException | None = None
        self.stopping = False
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._schedule = Schedule(self.batch_size)
        self._running = _Running([], Abort())
        self._context_parcel = context.send()

    def submit(self, job: Job) -> None:
        self._inbox.put(job)
        # The thread sets `stopping` and then empties the inbox, and we do the reverse. So either
        # it ends this job, or we see the flag. No caller waits for a thread that has gone.
        if self.stopping:
            raise closed_error()

    def cancel(self, job: Job) -> None:
        """Drop what is left of the job. A job that has ended is left alone."""
        if job.outcome is None:
            job.cancelled = True
            self._inbox.put(job)
            self._abort_if_unwanted()

    def stop(self) -> None:
        self.stopping = True
        self._inbox.put(None)  # to wake the thread if it is idle
        self._abort_if_unwanted()

    def _abort_if_unwanted(self) -> None:
        """Stop the running batch, unless some caller still waits for it.

        Each batch has an `Abort` of its own, so a call that comes late cannot stop the next one.
        """
        jobs, abort = self._running
        if self.stopping or all(job.cancelled for job in jobs):
            abort.set()

    def run(self) -> None:
        self.producer.thread = threading.current_thread()
        try:
            with self._context_parcel.receive() as context:
                while not self.stopping:
                    self._take_turn(context)
        finally:
            self.stopping = True
            self._read_inbox()
            for job in list(self._schedule.jobs):
                self._end(job, closed_error())
            self.producer.wake()

    def _take_turn(self, context: Context) -> None:
        if not self._schedule.jobs:
            self._receive(self._wait_for_message())
        self._read_inbox()
        if self._schedule.jobs:
            self._run_batch(context, self._schedule.next_batch())
            self._running = _Running([], self._running.abort)  # so that it keeps no rows alive
            self.producer.wake()

    def _wait_for_message(self) -> Job | None:
        try:
            return self._inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            release_threads()
        return self._inbox.get()

    def _read_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._receive(self._inbox.get())

    def _receive(self, job: Job | None) -> None:
        """A job comes once when it is submitted, and again if it is cancelled."""
        if job and job.cancelled:
            self._schedule.jobs.pop(job, None)
        elif job:
            self._schedule.jobs[job] = None

    def _run_batch(self, context: Context, jobs: list[Job]) -> None:
        self._running = running = _Running(jobs, Abort())
        self._abort_if_unwanted()  # a `cancel` or a `stop` just now saw only the previous batch
        for job in jobs:
            job.started = job.started or time.monotonic()
        try:
            texts = Tokenized(itertools.chain.from_iterable(job.parts[0] for job in jobs))
            rows = self._compute(context, texts, running.abort)
        except AbortedError:
            for job in jobs:  # a Ctrl-C inside `cancel` can keep the job's message from coming
                if job.cancelled:
                    del self._schedule.jobs[job]
            return
        except Exception as error:
            failure = detached(error)
        else:
            self.fault = None
            self._hand_out(jobs, rows, is_pooled=len(rows) == len(texts))
            return
        if len(jobs) > 1:
            # One text's NaN spreads to the whole batch, and the error does not say whose it was.
            for job in jobs:
                self._run_batch(context, [job])
        else:
            self.fault = lasting_fault(partial(self._compute_trial, context))
            self._end(jobs[0], failure)

    def _compute(self, context: Context, texts: Tokenized, abort: Abort | None) -> Rows:
        if self.ranks:
            return context.rank("", texts, abort=abort)  # each pair already holds its query
        return context.embed(texts, normalize=False, abort=abort)

    def _compute_trial(self, context: Context, text: str) -> Rows:
        return self._compute(context, self.tokenizer.texts([text], truncate=True), None)

    def _hand_out(self, jobs: list[Job], rows: Rows, is_pooled: bool) -> None:
        for job in jobs:
            part = job.parts.popleft()
            tokens = count_tokens(part)
            count = len(part) if is_pooled else tokens
            own, rows = rows[:count], rows[count:]
            job.tokens_left -= tokens
            try:
                job.rows.append(scale_to_unit_length(own) if job.normalize else own)
                if not job.parts:
                    self._end(job, np.concatenate(job.rows))
            except MemoryError as error:
                self._end(job, detached(error))

    def _end(self, job: Job, outcome: Rows | BaseException) -> None:
        del self._schedule.jobs[job]
        job.rows.clear()
        job.outcome = outcome
        self.producer.will_wake(job.waiters)


def _batch_size(context: Context) -> BatchSize:
    """This goes by the model's size and not by a clock, because the rounding of a text's result
    depends on what shares its batch, and a call that runs alone should always get the same answer.
    """
    with context.model as model:
        budget = _PARAMETERS_TIMES_TOKENS_PER_THREAD_SECOND * context.n_threads
        tokens = _MOST_TOKENS if native_model(model).on_gpu else budget // model.n_params
    tokens = min(max(tokens, _FEWEST_TOKENS), _MOST_TOKENS, context.n_ubatch)
    return BatchSize(context.n_seq_max, tokens)
