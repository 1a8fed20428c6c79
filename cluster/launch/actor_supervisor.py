"""Starts, watches, replaces and stops the four actors. Nothing else ever does."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray

from raykorn.actors.runtime.actor import Actor, ActorUnavailable, Failpoint, Setup
from raykorn.actors.runtime.lifecycle import START, Background, in_thread
from raykorn.actors.runtime.remote import Proxy, proxy_for
from raykorn.cluster.backends.ray.nodes import pinned_to
from raykorn.cluster.launch import processes
from raykorn.cluster.launch.failpoints import take_failpoint
from raykorn.protocol.actor_calls import (
    ActorCalls,
    ActorHandle,
    AuditCalls,
    CoreCalls,
    Health,
    LifecycleState,
    ShimCalls,
    StopReport,
)
from raykorn.protocol.errors import RaykornError, Unavailable, describe
from raykorn.protocol.messages import CORE, DISPATCHER, PLACEHOLDERS, SHIM
from raykorn.protocol.views import ActorView
from raykorn.tracing.spans import Step
from raykorn.tracing.tracer import Tracer

FIRST_ANSWER = 120.0  # a new process has Python and Ray to load
RESTART_TIMEOUT = 20.0
STOP_TIMEOUT = 5.0
STABLE_AFTER = 10.0
CRASH_LOOP = 3  # failures in a row
LONGEST_PAUSE = 30.0

log = logging.getLogger(__name__)


@dataclass
class ManagedActor:
    kind: type[Actor]
    handle: ActorHandle | None = None
    epoch: int = 0
    process: psutil.Process | None = None
    state: str = LifecycleState.NEW
    step: str = ""
    error: str = ""  # why the one before ended
    failures: int = 0
    restarts: int = 0
    running_since: float | None = None
    started: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def calls(self) -> ActorCalls:
        return proxy_for(self.handle)


class ActorSupervisor:
    def __init__(
        self,
        kinds: tuple[type[Actor], ...],
        setup: Callable[[str, Failpoint | None], Setup],
        failpoints: Path,
        hang_timeout: float,
        runtime_env: dict[str, Any],
        tracer: Tracer,
        fail: Callable[[BaseException], None],
    ) -> None:
        """`setup` gives each incarnation its epoch. `fail` hears of a failure during `start`."""
        self._setup = setup
        self._failpoints = failpoints
        self._hang_timeout = hang_timeout
        self._runtime_env = runtime_env
        self._tracer = tracer
        self._background = Background(fail)
        self._up = False
        self.members = {kind.name: ManagedActor(kind) for kind in kinds}
        self._classes: dict[str, Any] = {kind.name: ray.remote(kind) for kind in kinds}

    async def start(self) -> None:
        for member in self.members.values():
            self._background.spawn(self._keep(member))
        for member in self.members.values():
            await member.started.wait()
        self._up = True

    async def stop(self) -> dict[str, StopReport | None]:
        """Each actor's own report, or None for one that could not give any."""
        await self._background.cancel()
        reports = await asyncio.gather(
            *(self._retire(m, gently=True) for m in self.members.values())
        )
        return dict(zip(self.members, reports, strict=True))

    def status(self) -> list[ActorView]:
        return [
            ActorView(
                name,
                m.state,
                m.process.pid if m.process else None,
                m.epoch,
                m.step,
                m.restarts,
                m.error,
            )
            for name, m in self.members.items()
        ]

    def shim(self, restart_timeout: float = RESTART_TIMEOUT) -> ShimCalls:
        """Its calls wait so long for the actor to restart, and then raise Unavailable."""
        return Proxy(partial(self._call, SHIM, restart_timeout))

    def core(self, restart_timeout: float = RESTART_TIMEOUT) -> CoreCalls:
        return Proxy(partial(self._call, CORE, restart_timeout))

    def placeholder_manager(self, restart_timeout: float = RESTART_TIMEOUT) -> AuditCalls:
        return Proxy(partial(self._call, PLACEHOLDERS, restart_timeout))

    async def _call(
        self, name: str, restart_timeout: float, method: str, /, *args: object, **kwargs: object
    ) -> object:
        member, deadline = self.members[name], time.monotonic() + restart_timeout
        while True:
            try:
                if member.handle is not None:
                    return await getattr(member.handle, method).remote(*args, **kwargs)
            except ray.exceptions.RayTaskError as error:
                if not isinstance(error.cause, ActorUnavailable):
                    raise error.cause from None
            except ray.exceptions.RayError as error:
                log.debug("the %s did not answer: %s", name, error)
            if time.monotonic() > deadline or member.state == "crash-loop":
                cause = f": {member.error}" if member.error else ""
                raise Unavailable(f"the {name} is not running{cause}")
            await asyncio.sleep(0.05)

    async def _keep(self, member: ManagedActor) -> None:
        name = member.kind.name
        while True:
            began = time.time()
            try:
                await self._launch(member)
                await self._watch(member)
            except (RaykornError, ray.exceptions.RayError, psutil.Error) as error:
                died = not isinstance(error, RaykornError)
                member.error = "its process died" if died else describe(error)
            where = f" at the step {member.step}" if member.step else ""
            if member.running_since is None and member.state != LifecycleState.FAILED:
                cut_short = Step(f"{START} {name}", began, time.time(), member.error + where)
                self._tracer.record_life(name, member.epoch, START, [], cut_short)  # it could not
            if not self._up:
                raise RaykornError(f"the {name} failed to start{where}: {member.error}")
            log.warning("the %s of epoch %d ended%s: %s", name, member.epoch, where, member.error)
            pause = self._pause_after_failure(member, died)
            member.state = "crash-loop" if member.failures >= CRASH_LOOP else "restarting"
            await self._retire(member, gently=False)
            await asyncio.sleep(pause)
            member.restarts += 1

    def _pause_after_failure(self, member: ManagedActor, died: bool) -> float:
        ran, member.running_since = member.running_since, None
        stable = ran is not None and time.monotonic() - ran > STABLE_AFTER
        # One that started well and was then killed from outside has shown no fault of its own.
        member.failures = 1 if stable or (died and ran is not None) else member.failures + 1
        return (
            0.0
            if member.failures < CRASH_LOOP
            else min(2.0 ** (member.failures - CRASH_LOOP), LONGEST_PAUSE)
        )

    async def _launch(self, member: ManagedActor) -> None:
        name, member.step = member.kind.name, ""
        setup = self._setup(name, take_failpoint(self._failpoints, name))
        member.epoch, member.state = setup.epoch, LifecycleState.STARTING
        options = self._classes[name].options(
            name=f"raykorn-{setup.cluster}-{name}-{setup.epoch}",
            num_cpus=0,
            max_restarts=0,
            enable_task_events=False,  # Ray would report each batch to its own control plane
            runtime_env=self._runtime_env or None,
            max_concurrency=100_000,  # waiting submissions must never keep out a stop
            scheduling_strategy=pinned_to(ray.get_runtime_context().get_node_id()),
        )
        # If a stop comes now, the actor goes with its handle, which nobody holds.
        member.handle = await in_thread(partial(options.remote, setup))
        for other in self.members.values():
            other_name = other.kind.name
            if other.handle is not None and (name == DISPATCHER) != (other_name == DISPATCHER):
                other.calls.connect(name, member.epoch, member.handle)
                member.calls.connect(other_name, other.epoch, other.handle)
        health = await self._health(member, 0, FIRST_ANSWER)
        member.process = psutil.Process(health.pid)
        member.calls.start()

    async def _watch(self, member: ManagedActor) -> None:
        """Raises why the actor has to be replaced."""
        while True:
            running = member.state == LifecycleState.RUNNING
            health = await self._health(member, 0.5 if running else 0.05, self._hang_timeout)
            member.step = health.step
            if health.state in (LifecycleState.STOPPED, LifecycleState.FAILED):
                member.state = LifecycleState.FAILED
                raise RaykornError(health.error or "it was stopped")
            if health.state is LifecycleState.RUNNING and not running:
                member.state, member.running_since = LifecycleState.RUNNING, time.monotonic()
                member.started.set()

    async def _health(self, member: ManagedActor, after: float, timeout: float) -> Health:
        try:
            async with asyncio.timeout(after + timeout):
                return await member.calls.health(after)
        except TimeoutError:
            raise RaykornError(f"it hung for {timeout:g}s") from None

    async def _retire(self, member: ManagedActor, gently: bool) -> StopReport | None:
        """The process is gone when this returns, so it never overlaps its successor."""
        report = None
        if member.handle is not None:
            if gently and member.process:
                with suppress(TimeoutError, ray.exceptions.RayError):
                    async with asyncio.timeout(STOP_TIMEOUT + 1):
                        report = await member.calls.stop(STOP_TIMEOUT)
            with suppress(TimeoutError):  # Ray's head may be dead
                await asyncio.wait_for(in_thread(partial(ray.kill, member.handle)), 2)
            member.handle = None
        if member.process:
            processes.send([member.process], signal.SIGKILL)
            await in_thread(partial(processes.wait_gone, [member.process], STOP_TIMEOUT))
            member.process = None
        if gently:
            member.state, member.step = LifecycleState.STOPPED, ""
        return report
