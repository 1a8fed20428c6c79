"""The executor with `max_workers`, whose further calls wait in the client."""

import os
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

from raykorn.cluster.client.api import Api, Json
from raykorn.cluster.client.call import Call
from raykorn.cluster.client.executor import JobExecutor, JobFuture
from raykorn.cluster.client.outage import OUTAGE_TIMEOUT
from raykorn.protocol.errors import BadInput, Unauthorized, Unavailable
from raykorn.protocol.jobs import FINAL

P = ParamSpec("P")
T = TypeVar("T")


class BoundedExecutor(JobExecutor):
    """The thread that polls the jobs also submits the calls, oldest first."""

    # The calls that wait exist only in this process, so its exit waits, as for any standard pool.
    _watcher_is_daemon = False

    def __init__(
        self, api: Callable[[], AbstractContextManager[Api]], options: Json, max_workers: int
    ) -> None:
        if isinstance(max_workers, bool) or not isinstance(max_workers, int) or max_workers < 1:
            raise BadInput(f"max_workers must be a whole number above 0, not {max_workers!r}")
        super().__init__(api, options)
        self._max_workers = max_workers
        self._waiting: OrderedDict[JobFuture[Any], Call] = OrderedDict()
        # The call that has left `_waiting`, until the scheduler has taken or refused it.
        self._submitting: tuple[JobFuture[Any], Call] | None = None
        self._failing_since: float | None = None  # when its submission first failed
        self._stopping: set[str] = (
            set()
        )  # the jobs of cancelled futures, which count until they end
        self._environment: dict[str, str] = {}  # calls share one copy for as long as it is current

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> JobFuture[T]:
        if (environment := dict(os.environ)) != self._environment:
            self._environment = environment
        call = Call(fn, args, kwargs, self._environment)
        future: JobFuture[T] = JobFuture("")
        future.add_done_callback(lambda _: self._drop_if_waiting(future))
        with self._lock:
            self._check_open()
            self._waiting[future] = call
            self._start_watcher()
        return future

    def _unfinished(self) -> list[JobFuture[Any]]:
        # Those that wait come first, so that none of them takes the place of a cancelled job.
        submitting = [self._submitting[0]] if self._submitting else []
        return [*self._waiting, *submitting, *super()._unfinished()]

    def _is_idle(self) -> bool:
        return super()._is_idle() and not (self._waiting or self._submitting)

    def _drop_if_waiting(self, future: JobFuture[Any]) -> None:
        with self._lock:
            was_waiting = self._waiting.pop(future, None) is not None
        if was_waiting:
            future.set_running_or_notify_cancel()  # `wait` and `as_completed` see it only then

    def _forget(self, future: JobFuture[Any]) -> None:
        if future.cancelled():
            self._stopping.add(future.job)
        super()._forget(future)

    def _poll(self, futures: list[JobFuture[Any]]) -> bool:
        any_is_done = bool(futures) and super()._poll(futures)
        try:
            self._forget_stopped()
            while next_call := self._next_call():
                self._submit(*next_call)
                self._submitting = self._failing_since = None
        except Unavailable as error:
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since > OUTAGE_TIMEOUT:
                self._give_up([], error)
        else:
            self._failing_since = None
        return any_is_done

    def _forget_stopped(self) -> None:
        if self._stopping and self._waiting:
            with self._api() as api:
                states = api.states(list(self._stopping))
            self._stopping = {id for id, state in states.items() if state not in (None, *FINAL)}

    def _next_call(self) -> tuple[JobFuture[Any], Call] | None:
        with self._lock:
            has_room = len(self._futures) + len(self._stopping) < self._max_workers
            if self._submitting is None and self._waiting and has_room:
                self._submitting = self._waiting.popitem(last=False)
            return self._submitting

    def _submit(self, future: JobFuture[Any], call: Call) -> None:
        """Raises Unavailable if it should be tried again."""
        if future.cancelled() and not call.may_have_a_job:
            future.set_running_or_notify_cancel()
            return
        try:  # even for a cancelled future, as only its job's id lets us cancel that job
            with self._api() as api:
                future.job = call.submit(api, self._options)
        except Exception as error:
            if isinstance(error, Unavailable) and not isinstance(error, Unauthorized):
                raise
            _fail(future, error)
        else:
            self._follow(future)

    def _give_up(self, futures: list[JobFuture[Any]], error: BaseException) -> None:
        with self._lock:
            unsubmitted = [self._submitting[0]] if self._submitting else []
            if isinstance(error, Unavailable):
                unsubmitted += self._waiting
                self._waiting.clear()
            self._submitting = self._failing_since = None
        super()._give_up(futures, error)
        for future in unsubmitted:
            _fail(future, error)


def _fail(future: JobFuture[Any], error: BaseException) -> None:
    if future.set_running_or_notify_cancel():
        future.set_exception(error)
