"""Start and stop, written once: for the four actors and for the supervisor."""

import asyncio
import inspect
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
Release = Callable[[], object]  # its result is awaited if it can be

Observer = Callable[[str, spans.Step], None]  # hears of each step of a START or a STOP

START, STOP = "start", "stop"

T = TypeVar("T")


class Interrupted(RaykornError):
    """A stop came before the start was over."""


class Lifecycle:
    def __init__(self, observe: Observer = lambda event, step: None) -> None:
        self._observe = observe
        self.state = LifecycleState.NEW
        self.step = ""
        self.failure: BaseException | None = None
        self._owned: list[tuple[str, Release]] = []
        self._starting: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[StopReport] | None = None
        self._late: set[asyncio.Task[None]] = set()

    def own(self, name: str, release: Release) -> None:
        """Call this before acquiring, or with no `await` since, so no cancel falls between."""
        if self.state in (
            LifecycleState.STOPPED,
            LifecycleState.FAILED,
        ):  # a step that outran its cancellation
            self._late.add(asyncio.create_task(_call(release)))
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
            # Half of what is left, so that one that hangs cannot use up the others' time.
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
    """Tasks that belong together. An error in one is reported, never swallowed."""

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


async def in_thread(call: Callable[[], T]) -> T:
    """Run a blocking call on a thread that, if it hangs, holds up neither a stop nor the exit."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
