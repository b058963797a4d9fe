"""Whether the server can still answer, for `/health` and for Ray's health check."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Protocol

from pyllama import Engine
from pyllama._support.faults import TRIAL_TEXTS
from pyllama.protocols.errors import ApiError, shutting_down

_TRIAL_SECONDS = 0.5  # Kubernetes gives a probe one second by default


class Monitored(Protocol):
    """An engine, an embedder or a reranker, as the health check sees it."""

    @property
    def fault(self) -> BaseException | None:
        """The error that all its requests fail with, if there is one."""

    async def try_again(self) -> None:
        """Compute something trivial, which brings `fault` up to date."""


class _MonitoredEngine:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def fault(self) -> BaseException | None:
        return self._engine.fault

    async def try_again(self) -> None:
        with self._engine.submit(TRIAL_TEXTS[0], max_tokens=1) as completion:
            await completion


class Health:
    def __init__(self, engine: Engine | None, others: Sequence[Monitored]) -> None:
        self._engine = engine
        self._monitored = [_MonitoredEngine(engine), *others] if engine else others

    async def check(self) -> None:
        """Raise an `ApiError` if the server should be replaced. It is free while healthy."""
        if self._engine and self._engine.closed:
            raise shutting_down()
        for each in self._monitored:
            if each.fault is not None:
                # A load balancer sends an unhealthy server no requests, so only a trial of our own
                # can show that the model has recovered.
                with contextlib.suppress(Exception):
                    # Python 3.11's `wait_for` loses a cancellation that comes as the trial ends.
                    async with asyncio.timeout(_TRIAL_SECONDS):
                        await each.try_again()
            if (fault := each.fault) is not None:
                message = f"a model fails every request with {type(fault).__name__}"
                raise ApiError(503, f"{message}; restart the server", "model_failed")
