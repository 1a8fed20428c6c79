"""What all four actors share: their start steps, their stop, their tracer and their failpoints.

The launcher makes Ray actors of these classes. Nothing here imports Ray, so tests can run all four
on one event loop.
"""

import asyncio
import logging
import os
import pickle
import signal
import time
from dataclasses import dataclass, field
from functools import partial
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from raykorn.actors.runtime.gc_tuning import tune_garbage_collector
from raykorn.actors.runtime.heartbeat import Heartbeat
from raykorn.actors.runtime.lifecycle import (
    START,
    STOP,
    STOP_TIMEOUT,
    Background,
    Lifecycle,
    in_thread,
)
from raykorn.actors.store.address import JournalAddress
from raykorn.protocol.actor_calls import ActorCalls, Call, ConfigProblem, Health, StopReport
from raykorn.protocol.backend import Backend
from raykorn.protocol.errors import RaykornError, Unavailable, describe
from raykorn.tracing.spans import Step
from raykorn.tracing.tracer import Tracer

Action = Literal["fail", "pause", "kill"]

log = logging.getLogger(__name__)


class Failpoint(NamedTuple):
    """A fault for chaos tests. It triggers just after the named step has done its work."""

    step: str  # a start step, or "stop"
    action: Action


@dataclass(frozen=True)
class Setup:
    """What the supervisor gives each incarnation of an actor."""

    cluster: str  # the cluster's id
    epoch: int  # higher than that of every earlier incarnation
    journal: JournalAddress
    spans: Path  # the folder of the local span store
    logs: Path  # the folder of the actors' own logs
    backend: Backend
    kept_jobs: int = 10_000  # how many finished jobs the journal keeps
    drains_bad_nodes: bool = True
    failpoint: Failpoint | None = None
    # Its predecessor ran in another state folder, where the spans of its last moments are.
    spans_were_lost: bool = False
    launched: float = 0.0  # when the supervisor asked Ray for its process
    scheduler_name: str = ""  # the `schedulerName` of the pods to bind
    # The OTEL_* variables of this `up`. An adopted Ray cluster still has those of an earlier one.
    otel: dict[str, str] = field(default_factory=dict)


class ActorUnavailable(Unavailable):
    """The actor is not running. The caller may try again, and reach its successor."""


def log_to(path: Path) -> None:
    """Send this process's log to a file of bounded size."""
    handler = RotatingFileHandler(path, maxBytes=5 * 2**20, backupCount=1, delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("raykorn").setLevel(logging.INFO)
    logging.raiseExceptions = False  # a full disk is reported by the journal


class Actor(ActorCalls):
    name: ClassVar[str]
    steps: ClassVar[tuple[str, ...]]  # in order; each is done by the method `start_<step>`

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.lifecycle = Lifecycle(self._trace_step)
        # The steps so far of the start and of the stop, until each has its root span.
        self._steps: dict[str, list[Step]] = {START: [], STOP: []}
        self.background = Background(self.fail)
        self._heartbeat = Heartbeat(setup.logs, self.name)

    async def start(self) -> None:
        tune_garbage_collector()
        await self.lifecycle.start((step, partial(self._run_step, step)) for step in self.steps)
        self._trace_root(START)

    async def stop(self, timeout: float = STOP_TIMEOUT) -> StopReport:
        return await self.lifecycle.stop(timeout)

    async def health(self, after: float = 0.0) -> Health:
        await asyncio.sleep(after)
        self._heartbeat.beat()
        error = describe(self.lifecycle.failure) if self.lifecycle.failure else ""
        step = self.lifecycle.step or self.status_detail()
        return Health(self.lifecycle.state, step, os.getpid(), error, self.config_problem())

    async def serve(self, call: Call) -> bytes:
        self._heartbeat.beat()
        try:
            return pickle.dumps(await call.apply(self))
        finally:
            self._heartbeat.beat()

    def status_detail(self) -> str:
        """A note that `raykorn status` shows while the actor runs."""
        return ""

    def config_problem(self) -> ConfigProblem | None:
        return None

    async def start_tracing(self) -> None:
        began = time.time()
        log_to(self.setup.logs / f"{self.name}.log")
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            del os.environ[name]
        os.environ.update(self.setup.otel)
        self.tracer = Tracer(self.setup.cluster, self.name, self.setup.spans)
        self.lifecycle.own("tracer", self._close_tracer)
        if self.setup.launched:  # most of a start is the time that Python and Ray take to load
            self._trace_step(START, Step("launch", self.setup.launched, began))

    async def _close_tracer(self) -> None:
        """This is the last release, so it can trace the stop, and a start that was cut short."""
        self._trace_root(START)
        self._trace_root(STOP)
        await in_thread(self.tracer.close)

    def _trace_step(self, event: str, step: Step) -> None:
        if event in self._steps and hasattr(self, "tracer"):
            self._steps[event].append(step)
            self.tracer.record_lifecycle(self.name, self.setup.epoch, event, [step], None)

    def _trace_root(self, event: str) -> None:
        if (steps := self._steps.pop(event, None)) is not None:
            now, failure = time.time(), self.lifecycle.failure
            first_error = next((step.error for step in steps if step.error), "")
            error = describe(failure) if failure else first_error
            root = Step(f"{event} {self.name}", steps[0].start if steps else now, now, error)
            self.tracer.record_lifecycle(self.name, self.setup.epoch, event, [], root)

    def fail(self, error: BaseException) -> None:
        log.error("%s failed", self.name, exc_info=error)
        self.lifecycle.fail(error)

    async def _run_step(self, step: str) -> None:
        await getattr(self, f"start_{step}")()
        failpoint = self.setup.failpoint
        if failpoint and failpoint.step == step:
            await self._trigger(failpoint)
        elif failpoint and failpoint.step == STOP and step == self.steps[0]:
            # Releases run in reverse, so it triggers when only the tracer is left.
            self.lifecycle.own("failpoint", partial(self._trigger, failpoint))

    async def _trigger(self, failpoint: Failpoint) -> None:
        if failpoint.action == "fail":
            raise RaykornError(f"a fault was injected at {failpoint.step}")
        if failpoint.action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        log.warning("paused at %s", failpoint.step)
        await asyncio.Future()
