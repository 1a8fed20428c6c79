"""Start and stop, for the four actors and for the supervisor.

A start is a list of named steps. Each step calls `own` to say how to release what it acquires. A
stop cancels the start, if that is still going on, and then runs the releases in reverse. So a stop
is valid in every state, and releases exactly as much as the start acquired.
"""

import asyncio
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from raykorn.protocol.actor_calls import LifecycleState, StopReport
from raykorn.protocol.errors import RaykornError, describe
from raykorn.tracing import spans

STOP_TIMEOUT = 10.0

Step = tuple[str, Callable[[], Awaitable[None]]]
Release = Callable[[], object]  # may be a plain function or a coroutine function

Observer = Callable[[str, spans.Step], None]  # told of each finished step of a START or a STOP

START, STOP = "start", "stop"

T = TypeVar("T")

log = logging.getLogger(__name__)


class Interrupted(RaykornError):
    """A stop came before the start was over."""


class Lifecycle:
    def __init__(self, observe: Observer = lambda event, step: None) -> None:
        self._observe = observe
        self.state = LifecycleState.NEW
        self.step = ""  # the start step that is under way, or that was when the start ended
        self.failure: BaseException | None = None  # what caused the stop, if it was not asked for
        self._owned: list[tuple[str, Release]] = []  # in the order of acquisition
        self._starting: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[StopReport] | None = None
        self._late_releases: set[asyncio.Task[None]] = set()  # asyncio holds tasks only weakly

    def own(self, name: str, release: Release) -> None:
        """Call this before acquiring, or before the next `await`, where a stop could cancel."""
        if self.state in (LifecycleState.STOPPED, LifecycleState.FAILED):
            # A step that ignored its cancellation has acquired this after the stop.
            self._late_releases.add(asyncio.create_task(_call(release)))
        else:
            self._owned.append((name, release))

    async def start(self, steps: Iterable[Step]) -> None:
        """Run the steps. If one fails, or a stop comes, release everything and then raise."""
        if self.state is not LifecycleState.NEW:
            raise Interrupted(f"cannot start: already {self.state}")
        self.state = LifecycleState.STARTING
        self._starting = asyncio.create_task(self._run(steps))
        try:
            await asyncio.wait([self._starting])
        finally:
            if self.state is not LifecycleState.RUNNING:
                await self.stop()
        if self.state is not LifecycleState.RUNNING:
            raise self.failure or Interrupted(f"stopped during the step {self.step!r}")

    def fail(self, error: BaseException) -> None:
        """Stop because something broke. The first cause is the one that is kept."""
        if self._stopping is None:
            self.failure = error
            self._begin_stop(STOP_TIMEOUT)

    async def stop(self, timeout: float = STOP_TIMEOUT) -> StopReport:
        """Valid in every state. All callers share one stop, which a cancel does not cut short."""
        return await asyncio.shield(self._begin_stop(timeout))

    def _begin_stop(self, timeout: float) -> asyncio.Task[StopReport]:
        if self._stopping is None:
            self.state = LifecycleState.STOPPING
            if self._starting:
                self._starting.cancel()
            self._stopping = asyncio.create_task(self._release_all(timeout))
        return self._stopping

    async def _run(self, steps: Iterable[Step]) -> None:
        try:
            for self.step, run in steps:
                await self._run_step(run)
                if self.state is not LifecycleState.STARTING:
                    return
            self.state, self.step = LifecycleState.RUNNING, ""
        except Exception as error:
            self.fail(error)

    async def _run_step(self, run: Callable[[], Awaitable[None]]) -> None:
        began, problem = time.time(), ""
        try:
            await run()
        except BaseException as error:
            problem = describe(error) if isinstance(error, Exception) else "it was stopped"
            raise
        finally:
            self._observe(START, spans.Step(self.step, began, time.time(), problem))

    async def _release_all(self, timeout: float) -> StopReport:
        clock, report = asyncio.get_running_loop().time, StopReport()
        deadline = clock() + timeout

        async def attempt(name: str, task: asyncio.Task[None]) -> bool:
            # Each gets half of the time that is left, so one that hangs cannot use up the rest.
            await asyncio.wait([task], timeout=(deadline - clock()) / (2 if self._owned else 1))
            if not task.done():
                task.cancel()
                report.failed[name] = "it did not finish in time"
            elif not task.cancelled() and (error := task.exception()):
                report.failed[name] = describe(error)
            return name not in report.failed

        if self._starting:
            await attempt(f"the step {self.step!r}", self._starting)
        while self._owned:
            (name, release), began = self._owned.pop(), time.time()
            if await attempt(name, asyncio.create_task(_call(release))):
                report.released.append(name)
            problem = report.failed.get(name, "")
            self._observe(STOP, spans.Step(f"release {name}", began, time.time(), problem))
        self.state = LifecycleState.FAILED if self.failure else LifecycleState.STOPPED
        return report


class Background:
    """asyncio tasks that are cancelled together. An error in one is passed to `fail`."""

    def __init__(self, fail: Callable[[BaseException], None]) -> None:
        self._fail = fail
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)


async def _call(release: Release) -> None:
    if inspect.isawaitable(result := release()):
        await result


async def repeat(interval: float, work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await work()
        except Exception as error:  # it is tried again, and scheduling goes on meanwhile
            log.warning("periodic work failed: %s", describe(error))
        await asyncio.sleep(interval)


async def in_thread(call: Callable[[], T]) -> T:
    """Run a blocking call on a daemon thread, so that a hang delays neither a stop nor an exit."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
