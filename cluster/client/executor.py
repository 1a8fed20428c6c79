"""Runs Python calls as jobs. Only the caller and the task ever unpickle anything."""

import json
import pickle
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future
from contextlib import AbstractContextManager, suppress
from typing import Any, ParamSpec, TypeVar

import cloudpickle

from raykorn.cluster.client.api import PAGE, Api, Json, here
from raykorn.protocol.errors import BadInput, JobFailed, RaykornError, Unavailable
from raykorn.protocol.jobs import CANCELLED, FINAL, PENDING
from raykorn.protocol.uploads import MAX_UPLOAD

OUTAGE = 300.0  # how long futures outlast a scheduler that is down

P = ParamSpec("P")
T = TypeVar("T")


class RemoteTraceback(Exception):
    """The cause of an exception that a call raised: where it did so."""


class JobFuture(Future[T]):
    def __init__(self, job: str) -> None:
        super().__init__()
        self.job = job


class JobExecutor(Executor):
    def __init__(self, api: Callable[[], AbstractContextManager[Api]], options: Json) -> None:
        self._api = api
        self._options = options
        self._futures: dict[str, JobFuture[Any]] = {}
        self._lock = threading.RLock()
        self._watcher: threading.Thread | None = None
        self._closed = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> JobFuture[T]:
        if self._closed:
            raise RuntimeError("cannot schedule new futures after shutdown")
        header = {"python": "{}.{}".format(*sys.version_info), "path": sys.path[:1]}
        call = json.dumps(header).encode() + b"\n" + cloudpickle.dumps((fn, args, kwargs))
        if len(call) > MAX_UPLOAD:
            raise BadInput(f"a call with its arguments has at most {MAX_UPLOAD // 2**20} MiB")
        name = str(getattr(fn, "__qualname__", type(fn).__name__))[:200]
        with self._api() as api:
            if folder := self._options.get("working_dir"):
                api.call("GET", f"/uploads/{folder}")  # a use, which keeps it
            job = {"command": [f"{name}()"], **self._options}
            future: JobFuture[T] = JobFuture(api.submit(job, here(), api.upload(call))["id"])
        future.add_done_callback(lambda _: self._cancel_job(future))
        with self._lock:
            self._futures[future.job] = future
            if self._watcher is None:
                self._watcher = threading.Thread(target=self._watch, name="raykorn", daemon=True)
                self._watcher.start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._closed = True
            futures, watcher = list(self._futures.values()), self._watcher
        for future in futures if cancel_futures else ():
            future.cancel()
        if wait and watcher:
            watcher.join()

    def _cancel_job(self, future: JobFuture[Any]) -> None:
        if future.cancelled():
            with suppress(Unavailable), self._api() as api:
                api.cancel(future.job)

    def _watch(self) -> None:
        pause, working = 0.01, time.monotonic()
        while futures := self._unsettled():
            try:
                pause = 0.01 if self._look(futures) else min(1.5 * pause, 0.25)
                working = time.monotonic()
            except RaykornError as error:
                if not isinstance(error, Unavailable) or time.monotonic() - working > OUTAGE:
                    for future in futures:
                        self._settle(future, None, error)
            time.sleep(pause + len(futures) / 5000)

    def _unsettled(self) -> list[JobFuture[Any]]:
        with self._lock:
            if not self._futures:
                self._watcher = None
            return list(self._futures.values())

    def _look(self, futures: list[JobFuture[Any]]) -> bool:
        """Returns whether any has ended."""
        states: dict[str, str | None] = {}
        with self._api() as api:
            for first in range(0, len(futures), PAGE):
                ids = [future.job for future in futures[first : first + PAGE]]
                states |= api.call("POST", "/states", {"ids": ids})
            for future in futures:
                state = states[future.job]
                if future.cancelled() and state not in (None, *FINAL):
                    api.cancel(future.job)  # the first try may have met no scheduler
                if future.cancelled() or (state == CANCELLED and future.cancel()):
                    self._settle(future, None, None)
                elif state is None:
                    self._settle(future, None, JobFailed(f"{future.job} is no longer kept"))
                elif state in FINAL:
                    self._settle(future, *_outcome(api, future.job))
                elif state != PENDING:
                    self._begin(future)
        return any(future.done() for future in futures)

    def _begin(self, future: JobFuture[Any]) -> bool:
        """False if it was cancelled first. Its waiters are then told, once."""
        if future.job not in self._futures:
            return False
        if not (future.running() or future.set_running_or_notify_cancel()):
            self._drop(future)
            return False
        return True

    def _settle(self, future: JobFuture[Any], value: object, error: BaseException | None) -> None:
        if self._begin(future):
            self._drop(future)
            future.set_result(value) if error is None else future.set_exception(error)

    def _drop(self, future: JobFuture[Any]) -> None:
        with self._lock:
            del self._futures[future.job]


def _outcome(api: Api, id: str) -> tuple[object, BaseException | None]:
    job = api.job(id)
    (task,), data = job["tasks"], bytearray()
    if job["state"] == CANCELLED:
        return None, CancelledError(f"{id}: {job['reason']}")
    while (
        task["runs"] and (found := api.log(task["id"], task["runs"][-1][0], "result", len(data)))[1]
    ):
        if found[0] != len(data):
            return None, JobFailed(f"the result of {id} is larger than retention.log_size")
        data += found[1]
    if not data or task["exit_code"] not in (0, 1):
        return None, JobFailed(
            f"{id} {job['state']} with no result: {job['reason']}".removesuffix(": ")
        )
    try:
        value, error, traceback = pickle.loads(data)
    except Exception as unreadable:
        return None, unreadable
    if error is not None:
        error.__cause__ = RemoteTraceback(f"in {id}\n{traceback}")
    return value, error
