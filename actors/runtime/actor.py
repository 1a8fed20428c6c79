"""The part of an actor that touches the world: its lifecycle, its clock and its calls to peers.

The launcher makes Ray actors of these classes. Here a peer is only something with `.remote`.
"""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from raykorn.actors.runtime.gc_tuning import tune_garbage_collector
from raykorn.actors.runtime.lifecycle import (
    START,
    STOP,
    STOP_TIMEOUT,
    Background,
    Lifecycle,
    State,
    StopReport,
    in_thread,
)
from raykorn.actors.runtime.state_machine import Effects, StateMachine
from raykorn.protocol.backend import Backend, Connection
from raykorn.protocol.errors import RaykornError, Unavailable, describe
from raykorn.protocol.messages import DISPATCHER, Batch
from raykorn.tracing.spans import Step
from raykorn.tracing.tracer import Tracer

Action = Literal["fail", "pause", "kill"]

log = logging.getLogger(__name__)


class Failpoint(NamedTuple):
    """A fault for chaos tests. It springs once the named step has acquired what it does."""

    step: str
    action: Action


@dataclass(frozen=True)
class Setup:
    cluster: str
    epoch: int
    journal: Path
    spans: Path
    logs: Path
    backend: Backend
    kept_jobs: int = 10_000
    failpoint: Failpoint | None = None
    scheduler_name: str = ""  # of the pods that are ours
    otel: dict[str, str] = field(default_factory=dict)  # Ray's own may be from an earlier `up`


class Health(NamedTuple):
    state: State
    step: str
    pid: int
    error: str


class ActorUnavailable(Unavailable):
    """The actor is not running. Its successor may soon be."""


def log_to(path: Path) -> None:
    """Send this process's log to a file of bounded size."""
    handler = RotatingFileHandler(path, maxBytes=5 * 2**20, backupCount=1, delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("raykorn").setLevel(logging.INFO)
    logging.raiseExceptions = False  # a full disk is reported by the journal


class Actor:
    name: ClassVar[str]
    steps: ClassVar[tuple[str, ...]]  # each is the method `start_<step>`

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.life = Lifecycle(self._trace_step)
        self._steps: dict[str, list[Step]] = {START: [], STOP: []}
        self.background = Background(self.fail)

    async def start(self) -> None:
        tune_garbage_collector()
        await self.life.start((step, partial(self._run_step, step)) for step in self.steps)
        self._trace_whole(START)

    async def stop(self, timeout: float = STOP_TIMEOUT) -> StopReport:
        return await self.life.stop(timeout)

    async def health(self, after: float = 0.0) -> Health:
        """The supervisor keeps one such call waiting, and so hears of a death at once."""
        await asyncio.sleep(after)
        error = describe(self.life.failure) if self.life.failure else ""
        return Health(self.life.state, self.life.step or self.remark(), os.getpid(), error)

    def remark(self) -> str:
        """For `status`, while it runs."""
        return ""

    async def start_tracing(self) -> None:
        log_to(self.setup.logs / f"{self.name}.log")
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            del os.environ[name]
        os.environ.update(self.setup.otel)
        self.tracer = Tracer(self.setup.cluster, self.name, self.setup.spans)
        self.life.own("tracer", self._close_tracer)

    async def _close_tracer(self) -> None:
        """It is the last release, so the stop is known in full, and a start that did not finish."""
        self._trace_whole(START)
        self._trace_whole(STOP)
        await in_thread(self.tracer.close)

    def _trace_step(self, event: str, step: Step) -> None:
        if event in self._steps and hasattr(self, "tracer"):
            self._steps[event].append(step)
            self.tracer.record_life(self.name, self.setup.epoch, event, [step], None)

    def _trace_whole(self, event: str) -> None:
        if (steps := self._steps.pop(event, None)) is not None:
            now, failure = time.time(), self.life.failure
            error = describe(failure) if failure else next((s.error for s in steps if s.error), "")
            whole = Step(f"{event} {self.name}", steps[0].start if steps else now, now, error)
            self.tracer.record_life(self.name, self.setup.epoch, event, [], whole)

    def fail(self, error: BaseException) -> None:
        log.error("%s failed", self.name, exc_info=error)
        self.life.fail(error)

    async def _run_step(self, step: str) -> None:
        await getattr(self, f"start_{step}")()
        failpoint = self.setup.failpoint
        if failpoint and failpoint.step == step:
            await self._trigger(failpoint)
        elif failpoint and failpoint.step == STOP and step == self.steps[0]:
            self.life.own("failpoint", partial(self._trigger, failpoint))

    async def _trigger(self, failpoint: Failpoint) -> None:
        if failpoint.action == "fail":
            raise RaykornError(f"a fault was injected at {failpoint.step}")
        if failpoint.action == "kill":
            self.tracer.close()  # so that its trace shows how far it got
            os.kill(os.getpid(), signal.SIGKILL)
        log.warning("paused at %s", failpoint.step)
        await asyncio.Future()


M = TypeVar("M", bound=StateMachine)


class StateMachineActor(Actor, Generic[M]):
    """Feeds a state machine, and carries out its turns. No `await` falls within a change."""

    machine: M

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._linked = False
        self._dispatcher: Any = None
        self._outbox: list[Batch] = []
        self._posting = False
        self._alarm: asyncio.Handle | None = None
        self._backend: Connection | None = None
        self._early_events: list[Any] = []
        self._waiters: list[tuple[Callable[[], bool], asyncio.Future[None]]] = []

    # Start steps

    async def open_backend(self) -> list[Any]:
        self._backend = self.setup.backend.connect(
            self.name, self.setup.epoch, self._hear, self.fail
        )
        self.life.own("backend", self._backend.close)
        return await self._backend.open()

    async def start_links(self) -> None:
        self.life.own("links", self._unlink)
        self._linked = True
        self._hear(self._early_events)
        self._early_events.clear()

    async def start_snapshot(self) -> None:
        await self.until(lambda: self.machine.synced)

    async def _unlink(self) -> None:
        self._linked = False
        if self._alarm:
            self._alarm.cancel()
        for _, waiter in self._waiters:
            if not waiter.done():
                waiter.set_exception(self._unavailable())
        await self.background.cancel()

    # Calls from the other actors and the supervisor

    async def connect(self, name: str, epoch: int, handle: Any) -> None:
        if name == DISPATCHER and (self._dispatcher is None or epoch > self._dispatcher[0]):
            self._dispatcher = (epoch, handle)
            if self.serving:
                for link in self.machine.links.values():
                    link.resend_now()
                self.wake()

    async def deliver(self, batches: list[Batch]) -> list[Batch]:
        """What we have to say in return rides on the reply, which saves a call."""
        now = time.time()
        self.change(lambda: [self.machine.receive(batch, now) for batch in batches])
        self.take_turn()
        replies, self._outbox = self._outbox, []
        return replies

    # Turns

    @property
    def serving(self) -> bool:
        return self._linked and self.life.state in (State.STARTING, State.RUNNING)

    def require_serving(self) -> None:
        if not self.serving:
            raise self._unavailable()

    def require_running(self) -> None:
        if self.life.state is not State.RUNNING:
            raise self._unavailable()

    def change(self, apply: Callable[[], object]) -> None:
        """A machine that raises may be half changed, so the actor fails and is rebuilt."""
        if self.serving:
            try:
                apply()
            except Exception as error:
                self.fail(error)

    def wake(self) -> None:
        """Take a turn soon. All that happens until then shares it, and its one commit."""
        if self._alarm:
            self._alarm.cancel()
        self._alarm = asyncio.get_running_loop().call_soon(self.take_turn)

    def take_turn(self) -> None:
        self.change(self._turn)

    def commit(self, turn: Effects) -> None:
        """Make the turn's changes durable. Nothing of it leaves the actor before."""

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait until the condition holds after a turn."""
        self.require_serving()
        if not condition():
            self._waiters.append((condition, waiter := asyncio.get_running_loop().create_future()))
            await waiter

    def _turn(self) -> None:
        turn = self.machine.turn(time.time())
        self.commit(turn)
        if turn.commands and self._backend:
            self._backend.perform(turn.commands)
        if turn.batches and self._dispatcher:
            self._outbox += turn.batches
            if not self._posting:
                self._posting = True
                self.background.spawn(self._post())
        self.tracer.record(turn.spans)
        for condition, waiter in self._waiters:
            if not waiter.done() and condition():
                waiter.set_result(None)
        self._waiters = [entry for entry in self._waiters if not entry[1].done()]
        if self._alarm:
            self._alarm.cancel()
        if (deadline := self.machine.deadline()) is not None:
            delay = max(deadline - time.time(), 0.0)
            self._alarm = asyncio.get_running_loop().call_later(delay, self.take_turn)

    async def _post(self) -> None:
        while batches := self._outbox:
            self._outbox = []
            try:
                await self._dispatcher[1].post.remote(batches)
            except Exception as error:  # the links send again what was not acknowledged
                log.debug("the dispatcher took no batch: %s", error)
        self._posting = False

    def _hear(self, events: list[Any]) -> None:
        if not self._linked:
            self._early_events += events
            return
        now = time.time()
        self.change(lambda: [self.machine.on_event(event, now) for event in events])
        self.wake()

    def _unavailable(self) -> Unavailable:
        if self.life.failure:
            return ActorUnavailable(f"the {self.name} failed: {describe(self.life.failure)}")
        return ActorUnavailable(f"the {self.name} is {self.life.state}")
