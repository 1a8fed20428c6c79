"""Starts, watches, replaces and stops the four actors. Nothing else ever does."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import psutil
import ray

from raykorn.actors.runtime.actor import Actor, ActorUnavailable, Failpoint, Setup
from raykorn.actors.runtime.heartbeat import Heartbeat
from raykorn.actors.runtime.lifecycle import Background, in_thread
from raykorn.actors.runtime.remote import proxy_for
from raykorn.actors.runtime.timeouts import async_timeout
from raykorn.actors.store.database import JournalError
from raykorn.cluster.backends.ray.nodes import pinned_to
from raykorn.cluster.launch import processes
from raykorn.cluster.launch.actor_proxies import ActorProxies
from raykorn.cluster.launch.failpoints import take_failpoint
from raykorn.cluster.launch.restart_tracer import RestartTracer
from raykorn.cluster.launch.watchdog import ProcessShare, Stalled, Watchdog, machine_share
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.actor_calls import (
    ActorCalls,
    ActorHandle,
    Call,
    ConfigProblem,
    Health,
    LifecycleState,
    Restart,
    StopReport,
)
from raykorn.protocol.errors import RaykornError, StillStarting, Unavailable, describe
from raykorn.protocol.messages import DISPATCHER
from raykorn.protocol.views import ActorView
from raykorn.tracing.spans import Step
from raykorn.tracing.tracer import Tracer

LOAD_TIMEOUT = 120.0  # a new process has Python and Ray to load before it can answer
STOP_TIMEOUT = 5.0
STABLE_AFTER = 10.0  # an actor that has run this long starts a new count of failures
CRASH_LOOP_FAILURES = 3
LONGEST_BACKOFF = 30.0
JOURNAL_RETRY_DELAY = 0.5
RESTART_TRACE_TIMEOUT = 600.0
RESTARTING, CRASH_LOOP = "restarting", "crash-loop"

log = logging.getLogger(__name__)


@dataclass
class ManagedActor:
    """One of the four, across all its incarnations."""

    kind: type[Actor]
    heartbeat: Heartbeat
    tracer: RestartTracer
    handle: ActorHandle | None = None  # of the present incarnation, if there is one
    epoch: int = 0
    launched: float = 0.0  # when Ray was asked for that incarnation
    process: psutil.Process | None = None  # known once it has answered a health check
    state: str = LifecycleState.NEW  # or RESTARTING or CRASH_LOOP, between incarnations
    step: str = ""  # the start step that it last reported
    config_problem: ConfigProblem | None = None  # as it last reported while it ran
    error: str = ""  # why the previous incarnation ended
    failures: int = 0  # in a row, for the back-off
    restarts: int = 0
    running_since: float | None = None  # None until its start has finished
    started: asyncio.Event = field(default_factory=asyncio.Event)  # set by its first good start

    @property
    def calls(self) -> ActorCalls:
        return proxy_for(self.handle)

    def unavailable(self) -> Unavailable:
        if self.state == LifecycleState.STARTING and self.failures < CRASH_LOOP_FAILURES:
            where = f", at the step {self.step}" if self.step else ""
            return StillStarting(f"the {self.kind.name} is still starting{where}")
        cause = f": {self.error}" if self.error else ""
        return Unavailable(f"the {self.kind.name} is not running{cause}")


class ActorSupervisor:
    def __init__(
        self,
        kinds: tuple[type[Actor], ...],
        setup: Callable[[str, Failpoint | None], Setup],
        outage: Callable[[], str],
        state: StateDir,
        cluster: str,
        hang_timeout: float,
        runtime_env: dict[str, Any],
        tracer: Tracer,
        fail: Callable[[BaseException], None],
    ) -> None:
        """`setup` gives each incarnation its epoch, and blocks. No actor runs while `outage` gives
        a cause. `fail` is told of a failure during `start`.
        """
        self._setup = setup
        self._outage = outage
        self._failpoints = state.failpoints
        self._hang_timeout = hang_timeout
        self._runtime_env = runtime_env
        self._background = Background(fail)
        self._is_failure_final = True  # as it is during the start of an `up`
        self._actors = {
            kind.name: ManagedActor(
                kind,
                Heartbeat(state.logs, kind.name),
                RestartTracer(tracer, state.spans, cluster, kind.name),
            )
            for kind in kinds
        }
        self._classes: dict[str, Any] = {kind.name: ray.remote(kind) for kind in kinds}

    async def start(self, may_fail: bool) -> None:
        """Unless it may fail, it keeps replacing an actor that does, even from the first."""
        self._is_failure_final = may_fail
        for actor in self._actors.values():
            self._background.spawn(self._keep_running(actor))
        for actor in self._actors.values():
            await actor.started.wait()
        self._is_failure_final = False

    async def stop(self) -> dict[str, StopReport | None]:
        """Each actor's own report, or None for one that could not give any."""
        await self._background.cancel()
        reports = await asyncio.gather(*map(self._stop, self._actors.values()))
        return dict(zip(self._actors, reports, strict=True))

    def status(self) -> list[ActorView]:
        return [
            ActorView(
                name=name,
                state=actor.state,
                pid=actor.process.pid if actor.process else None,
                epoch=actor.epoch,
                step=actor.step,
                restarts=actor.restarts,
                last_error=actor.error,
            )
            for name, actor in self._actors.items()
        ]

    def config_problem(self) -> ConfigProblem | None:
        return next(filter(None, (actor.config_problem for actor in self._actors.values())), None)

    async def call(self, name: str, call: Call, restart_timeout: float) -> bytes:
        """The pickled result. It waits so long for the actor to run, then raises Unavailable."""
        actor, deadline, pause = self._actors[name], time.monotonic() + restart_timeout, 0.05
        while True:
            try:
                if actor.handle is not None:
                    return await actor.calls.serve(call)
            except ray.exceptions.RayTaskError as error:
                if not isinstance(error.cause, ActorUnavailable):
                    raise error.cause from None
            except ray.exceptions.RayError as error:
                log.debug("the %s did not answer: %s", name, error)
            self._require_journal()
            if time.monotonic() > deadline or actor.state == CRASH_LOOP:
                raise actor.unavailable()
            await asyncio.sleep(pause)
            pause = min(1.1 * pause, 0.5)  # many callers must not slow a long recovery

    async def _keep_running(self, actor: ManagedActor) -> None:
        name = actor.kind.name
        while True:
            try:
                await self._launch(actor)
                await self._watch(actor)
            except (RaykornError, ray.exceptions.RayError, psutil.Error) as error:
                died = not isinstance(error, RaykornError)
                actor.error = "its process died" if died else describe(error)
            where = f" at the step {actor.step}" if actor.step else ""
            ended, has_stopped_itself = time.time(), actor.state == LifecycleState.FAILED
            actor.tracer.ended(actor.epoch, ended, actor.error)
            if actor.running_since is None and not has_stopped_itself and actor.epoch:
                actor.tracer.cut_short(actor.epoch, actor.launched, ended, actor.error + where)
            if self._is_failure_final:
                actor.state = LifecycleState.FAILED
                raise RaykornError(f"the {name} failed to start{where}: {actor.error}")
            log.warning("the %s of epoch %d ended%s: %s", name, actor.epoch, where, actor.error)
            backoff = self._count_failure(actor, died)
            actor.state = CRASH_LOOP if actor.failures >= CRASH_LOOP_FAILURES else RESTARTING
            releases = await self._terminate(actor)
            if not has_stopped_itself:
                actor.tracer.killed(actor.epoch, ended, time.time(), actor.error, releases)
            await asyncio.sleep(backoff)
            actor.restarts += 1

    def _count_failure(self, actor: ManagedActor, died: bool) -> float:
        """Returns how long to wait before the next start."""
        since, actor.running_since = actor.running_since, None
        # One that started well and was then killed from outside has shown no fault of its own.
        resets_backoff = since is not None and (died or time.monotonic() - since > STABLE_AFTER)
        actor.failures = 1 if resets_backoff else actor.failures + 1
        if actor.failures < CRASH_LOOP_FAILURES:
            return 0.0
        return min(2.0 ** (actor.failures - CRASH_LOOP_FAILURES), LONGEST_BACKOFF)

    def _require_journal(self) -> None:
        if cause := self._outage():
            raise JournalError(cause)

    async def _next_setup(self, actor: ManagedActor) -> Setup:
        """A journal that fails is no fault of the actor's, and is tried again with no back-off."""
        name = actor.kind.name
        failpoint = take_failpoint(self._failpoints, name)
        while True:
            try:
                self._require_journal()
                return await in_thread(partial(self._setup, name, failpoint))
            except JournalError as error:
                if self._is_failure_final:
                    raise
                actor.state, actor.error = CRASH_LOOP, str(error)
            await asyncio.sleep(JOURNAL_RETRY_DELAY)

    async def _launch(self, actor: ManagedActor) -> None:
        name, actor.step = actor.kind.name, ""
        setup = await self._next_setup(actor)
        is_first, actor.epoch, actor.state = not actor.epoch, setup.epoch, LifecycleState.STARTING
        actor.launched = time.time()
        if is_first:
            follow = actor.tracer.follow_earlier_supervisor
            await in_thread(partial(follow, actor.epoch, actor.heartbeat))
        setup = replace(
            setup, launched=actor.launched, spans_were_lost=actor.tracer.spans_were_lost
        )
        options = self._classes[name].options(
            name=f"raykorn-{setup.cluster}-{name}-{setup.epoch}",
            num_cpus=0,
            max_restarts=0,
            enable_task_events=False,  # Ray would report each batch to its own control plane
            runtime_env=self._runtime_env or None,
            max_concurrency=100_000,  # waiting submissions must never block a call to stop
            scheduling_strategy=pinned_to(ray.get_runtime_context().get_node_id()),
        )
        # If a stop cancels this, nobody holds the handle, and so Ray ends the actor.
        actor.handle = await in_thread(partial(options.remote, setup))
        # The dispatcher knows the other three, and each of them knows only the dispatcher.
        for other in self._actors.values():
            other_name = other.kind.name
            if other.handle is not None and (name == DISPATCHER) != (other_name == DISPATCHER):
                other.calls.connect(name, actor.epoch, actor.handle)
                actor.calls.connect(other_name, other.epoch, other.handle)
        health = await self._health(actor, 0, LOAD_TIMEOUT)
        actor.process = psutil.Process(health.pid)
        actor.calls.start()

    async def _watch(self, actor: ManagedActor) -> None:
        """Never returns. It raises the reason that the actor has to be replaced."""
        while True:
            running = actor.state == LifecycleState.RUNNING
            health = await self._health(actor, 0.5 if running else 0.05, self._hang_timeout)
            actor.step = health.step
            if health.state is LifecycleState.RUNNING:
                actor.config_problem = health.config_problem
            self._require_journal()
            if health.state in (LifecycleState.STOPPED, LifecycleState.FAILED):
                actor.state = LifecycleState.FAILED
                raise RaykornError(health.error or "it was stopped")
            if health.state is LifecycleState.RUNNING and not running:
                actor.state, actor.running_since = LifecycleState.RUNNING, time.monotonic()
                actor.started.set()
                if restart := actor.tracer.started(actor.epoch):
                    self._background.spawn(self._trace_restart(restart))

    async def _trace_restart(self, restart: Restart) -> None:
        """The shim knows which tasks lived through it, and may be restarting too."""
        try:
            await ActorProxies(self.call).shim(RESTART_TRACE_TIMEOUT).trace_restart(restart)
        except Exception as error:  # no fault of tracing may stop the scheduler
            log.warning("the %s's restart is not traced: %s", restart.actor, describe(error))

    async def _health(self, actor: ManagedActor, after: float, timeout: float) -> Health:
        share = ProcessShare(actor.process) if actor.process else machine_share
        watchdog = Watchdog(after + timeout, share, actor.heartbeat.last)
        try:
            return await watchdog.wait(actor.calls.health(after))
        except Stalled:
            raise RaykornError(f"it hung for {timeout:g}s") from None

    async def _stop(self, actor: ManagedActor) -> StopReport | None:
        began, report = time.time(), None
        if actor.handle is not None and actor.process:
            with suppress(asyncio.TimeoutError, ray.exceptions.RayError):
                async with async_timeout(STOP_TIMEOUT + 1):
                    report = await actor.calls.stop(STOP_TIMEOUT)
        if (releases := await self._terminate(actor)) and report is None:
            cause = "it did not finish its stop"
            if actor.state == LifecycleState.STARTING:
                actor.tracer.cut_short(actor.epoch, actor.launched, began, "it was stopped")
            actor.tracer.killed(actor.epoch, began, time.time(), cause, releases)
        actor.state, actor.step = LifecycleState.STOPPED, ""
        return report

    async def _terminate(self, actor: ManagedActor) -> list[Step]:
        """Returns what it released. The process is gone then, and never overlaps its successor."""
        releases, began = [], time.time()
        if actor.handle is not None:
            with suppress(asyncio.TimeoutError):  # Ray's head may be dead
                await asyncio.wait_for(in_thread(partial(ray.kill, actor.handle)), 2)
            actor.handle = None
            releases.append(Step("release Ray actor", began, began := time.time()))
        if actor.process:
            processes.send([actor.process], signal.SIGKILL)
            await in_thread(partial(processes.wait_gone, [actor.process], STOP_TIMEOUT))
            actor.process = None
            releases.append(Step("release process", began, time.time()))
        return releases
