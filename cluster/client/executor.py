"""Runs Python calls as jobs. Only the caller and the task ever unpickle anything."""

import os
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future
from contextlib import AbstractContextManager, suppress
from typing import Any, ParamSpec, TypeVar

from raykorn.cluster.client.api import Api, Json
from raykorn.cluster.client.call import Call
from raykorn.cluster.client.outage import OUTAGE_TIMEOUT
from raykorn.protocol.errors import JobFailed, RaykornError, Unavailable
from raykorn.protocol.jobs import CANCELLED, FINAL, PENDING
from raykorn.protocol.views import TaskView

P = ParamSpec("P")
T = TypeVar("T")


class RemoteTraceback(Exception):
    """The traceback of an exception that a call raised, attached as that exception's cause."""


class JobFuture(Future[T]):
    """A future whose `job` is the id of the job that runs its call, or empty until there is one."""

    def __init__(self, job: str) -> None:
        super().__init__()
        self.job = job


class JobExecutor(Executor):
    """Submits a job for each call. One thread polls the jobs, and completes their futures."""

    _watcher_is_daemon = True  # the jobs go on without this process

    def __init__(self, api: Callable[[], AbstractContextManager[Api]], options: Json) -> None:
        self._api = api  # lends a connection
        self._options = options  # of every job, as the API takes them
        self._futures: dict[str, JobFuture[Any]] = {}  # those not yet completed, by job id
        self._lock = threading.RLock()
        self._watcher: threading.Thread | None = None  # runs only while there are futures
        self._closed = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> JobFuture[T]:
        self._check_open()
        call = Call(fn, args, kwargs, os.environ)
        with self._api() as api:
            future: JobFuture[T] = JobFuture(call.submit(api, self._options))
        self._follow(future)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._closed = True
            futures, watcher = self._unfinished(), self._watcher
        if cancel_futures:
            for future in futures:
                future.cancel()
        if wait and watcher:
            watcher.join()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _unfinished(self) -> list[JobFuture[Any]]:
        return list(self._futures.values())

    def _is_idle(self) -> bool:
        return not self._futures

    def _follow(self, future: JobFuture[Any]) -> None:
        """Its job has been submitted."""
        future.add_done_callback(lambda _: self._cancel_job_if_cancelled(future))
        with self._lock:
            self._futures[future.job] = future
            self._start_watcher()

    def _start_watcher(self) -> None:
        if self._watcher is None:
            is_daemon = self._watcher_is_daemon
            self._watcher = threading.Thread(target=self._watch, name="raykorn", daemon=is_daemon)
            self._watcher.start()

    def _cancel_job_if_cancelled(self, future: JobFuture[Any]) -> None:
        if future.cancelled():
            with suppress(Unavailable), self._api() as api:
                api.cancel(future.job, timeout=0)  # the watcher tries again

    def _watch(self) -> None:
        pause, last_reply = 0.01, time.monotonic()
        while (futures := self._futures_to_poll()) is not None:
            try:
                pause = 0.01 if self._poll(futures) else min(1.5 * pause, 0.25)
                last_reply = time.monotonic()
            except RaykornError as error:
                outage = time.monotonic() - last_reply
                if not isinstance(error, Unavailable) or outage > OUTAGE_TIMEOUT:
                    self._give_up(futures, error)
            time.sleep(pause + len(futures) / 5000)  # the larger the poll, the less often

    def _give_up(self, futures: list[JobFuture[Any]], error: BaseException) -> None:
        for future in futures:
            self._complete(future, None, error)

    def _futures_to_poll(self) -> list[JobFuture[Any]] | None:
        """None ends the watcher, and the next `submit` starts another."""
        with self._lock:
            if self._is_idle():
                self._watcher = None
                return None
            return list(self._futures.values())

    def _poll(self, futures: list[JobFuture[Any]]) -> bool:
        """Bring each future up to date with its job. Returns whether any is done."""
        with self._api() as api:
            states = api.states([future.job for future in futures])
            for future in futures:
                state = states[future.job]
                if future.cancelled() and state not in (None, *FINAL):
                    api.cancel(future.job, timeout=0)  # the shim may have been down until now
                if future.cancelled() or (state == CANCELLED and future.cancel()):
                    self._complete(future, None, None)
                elif state is None:
                    self._complete(future, None, JobFailed(f"{future.job} is no longer kept"))
                elif state in FINAL:
                    self._complete(future, *_outcome(api, future.job))
                elif state != PENDING:
                    self._mark_running(future)
        return any(future.done() for future in futures)

    def _mark_running(self, future: JobFuture[Any]) -> bool:
        """Returns False if the future was cancelled first. Its waiters are then notified once."""
        if future.job not in self._futures:
            return False
        if not (future.running() or future.set_running_or_notify_cancel()):
            self._forget(future)
            return False
        return True

    def _complete(self, future: JobFuture[Any], value: object, error: BaseException | None) -> None:
        if self._mark_running(future):
            self._forget(future)
            if error is None:
                future.set_result(value)
            else:
                future.set_exception(error)

    def _forget(self, future: JobFuture[Any]) -> None:
        with self._lock:
            del self._futures[future.job]


def _outcome(api: Api, id: str) -> tuple[object, BaseException | None]:
    """The value that an ended job's call returned, or else the exception for its future."""
    job = api.job_view(id)
    (task,) = job.tasks
    if job.state == CANCELLED:
        return None, CancelledError(f"{id}: {job.reason}")
    data = _read_result(api, task)
    if data is None:
        return None, JobFailed(f"the result of {id} is larger than retention.log_size")
    if not data or task.exit_code not in (0, 1):  # a call that raised exits with 1
        return None, JobFailed(f"{id} {job.state} with no result: {job.reason}".removesuffix(": "))
    try:
        value, error, traceback = pickle.loads(data)
    except Exception as unpickling_error:
        return None, unpickling_error
    if error is not None:
        error.__cause__ = RemoteTraceback(f"in {id}\n{traceback}")
    return value, error


def _read_result(api: Api, task: TaskView) -> bytearray | None:
    """The last attempt's pickled result, or None if the size cap dropped a part of it."""
    data = bytearray()
    if not task.runs:
        return data
    attempt, _node = task.runs[-1]
    while True:
        chunk = api.log(task.id, attempt, "result", len(data))
        if not chunk.data:
            return data
        if chunk.offset != len(data):
            return None
        data += chunk.data
