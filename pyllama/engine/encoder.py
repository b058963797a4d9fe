"""Encoding requests' pictures off the engine's thread, so that other streams go on meanwhile."""

from collections.abc import Callable
from functools import partial

from pyllama._support.failures import detached
from pyllama._support.threads import Workers
from pyllama.core.context.abort import Abort, flag_of
from pyllama.core.media.chunks import MediaChunk
from pyllama.core.model.model import Model, native_model
from pyllama.engine.job import Job, JobState


class PictureEncoder:
    """Keeps a job in WAITING_FOR_PICTURES until all its pictures have their embeddings.

    Only `_encode` runs on the worker thread. It reports back through `post`, which has the engine's
    thread call a function. If encoding fails, `fail` is called there to end the job.
    """

    def __init__(
        self,
        model: Model,
        post: Callable[[Callable[[], object]], object],
        fail: Callable[[Job, BaseException], object],
    ) -> None:
        self._model, self._post, self._fail = model, post, fail
        self._worker = Workers("pyllama-pictures")
        self._encoding: dict[Job, Abort] = {}

    def add(self, job: Job) -> None:
        """Start on a WAITING job's pictures. A job with none to encode is left as it is."""
        chunks = job.generation.media
        if not all(chunk.encoded for chunk in chunks):
            job.move_to(JobState.WAITING_FOR_PICTURES)
            self._encoding[job] = abort = Abort()
            self._worker.start(partial(self._encode, job, chunks, abort))

    def remove(self, job: Job) -> None:
        if abort := self._encoding.pop(job, None):
            abort.set()

    def _encode(self, job: Job, chunks: list[MediaChunk], abort: Abort) -> None:
        error = None
        try:
            if not abort.is_set():
                with self._model.share() as model:
                    native_model(model).require_projector().encode(chunks, flag_of(abort))
        except BaseException as raised:
            error = detached(raised)
        self._post(partial(self._encoded, job, error))

    def _encoded(self, job: Job, error: BaseException | None) -> None:
        if not self._encoding.pop(job, None):  # the job has ended meanwhile
            return
        job.move_to(JobState.WAITING)
        if error is not None:
            self._fail(job, error)
