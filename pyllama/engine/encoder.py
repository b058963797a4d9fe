"""Encoding requests' pictures off the engine's thread, so that other streams go on."""

from collections.abc import Callable
from functools import partial

from pyllama._support.failures import detached
from pyllama._support.threads import Workers
from pyllama.core.context.abort import Abort, flag_of
from pyllama.core.media.chunks import MediaChunk
from pyllama.core.model.model import Model, native_model
from pyllama.engine.job import Job


class PictureEncoder:
    """Used by the engine's thread alone. `done` is called there, with any error."""

    def __init__(
        self,
        model: Model,
        post: Callable[[Callable[[], object]], object],
        done: Callable[[Job, BaseException | None], object],
    ) -> None:
        self._model, self._post, self._done = model, post, done
        self._worker = Workers("pyllama-pictures")
        self._waiting: dict[Job, None] = {}
        self._started: dict[Job, Abort] = {}

    def add(self, job: Job) -> None:
        job.encoding = not all(chunk.encoded for chunk in job.generation.media)
        if job.encoding:
            self._waiting[job] = None

    def update(self) -> None:
        """Start on jobs that do not wait for the store, which may have their embeddings."""
        for job in [each for each in self._waiting if each.ready]:
            del self._waiting[job]
            job.encoding = not all(chunk.encoded for chunk in job.generation.media)
            if job.encoding:
                self._started[job] = abort = Abort()
                self._worker.start(partial(self._encode, job, job.generation.media, abort))

    def remove(self, job: Job) -> None:
        self._waiting.pop(job, None)
        if abort := self._started.pop(job, None):
            abort.set()

    def _encode(self, job: Job, chunks: list[MediaChunk], abort: Abort) -> None:
        failure = None
        try:
            if not abort.is_set():
                with self._model.share() as model:
                    native_model(model).require_projector().encode(chunks, flag_of(abort))
        except BaseException as error:
            failure = detached(error)
        self._post(partial(self._encoded, job, failure))

    def _encoded(self, job: Job, failure: BaseException | None) -> None:
        if self._started.pop(job, None):
            job.encoding = False
            self._done(job, failure)
