"""The Python client. docs/python.md is its manual."""

import json
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack
from warnings import warn

import msgspec

from raykorn.cluster.client.api import Api, Json, here, is_task, own_token
from raykorn.cluster.client.executor import JobExecutor
from raykorn.cluster.client.follow import LogChunk, Reader
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import BadInput
from raykorn.protocol.jobs import FINAL
from raykorn.protocol.views import JobView

Amount = float | str
Folder = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The keys of a job file."""

    name: str
    queue: str
    cpu: Amount
    memory: Amount
    gpu: Amount
    resources: Mapping[str, Amount]
    selector: Mapping[str, str]
    count: int
    gang: bool
    ray: bool
    bundles: int
    same: str
    prefer_same: str
    priority: int
    grace: Amount
    time_limit: Amount
    retries: int
    after: Sequence[str]
    env: Mapping[str, str]
    tags: Mapping[str, str]
    cwd: Folder
    working_dir: Folder


class Client:
    """With no arguments, it finds the scheduler as the `raykorn` command does. Thread-safe."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._url = url or os.environ.get("RAYKORN_URL")
        self._token = token
        self._state = StateDir()
        self._idle: list[Api] = []
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes its connections. Jobs go on."""
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def submit(self, command: Sequence[Folder], **options: Unpack[Options]) -> str:
        """Queue a command, given as an argument list. Returns the job's id."""
        return self.submit_spec({"command": command, **options})

    def submit_spec(self, spec: Mapping[str, Any] | Folder) -> str:
        """Queue a job file, or a mapping with a job file's keys. Returns the job's id."""
        if not isinstance(spec, Mapping):
            from raykorn.protocol.jobfile import read_job_file

            spec = read_job_file(Path(spec), {})
        with self._api() as api:
            receipt = api.submit(prepared(api, spec), here())
        for warning in receipt["warnings"]:
            warn(f"{receipt['id']}: {warning}", stacklevel=2)
        return str(receipt["id"])

    def job(self, id: str) -> JobView:
        """A job with all its tasks. For a task's id, its job with that task alone."""
        with self._api() as api:
            return msgspec.convert(api.whole_job(id), JobView)

    def jobs(self, finished: bool = False) -> list[JobView]:
        """The unfinished jobs, or all, without their tasks."""
        with self._api() as api:
            return msgspec.convert(list(api.jobs(finished, with_tasks=False)), list[JobView])

    def wait(self, id: str, timeout: float | None = None) -> JobView:
        """Returns the job once it has ended, however it did. Raises TimeoutError."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with self._api() as api:
            while True:
                left = deadline - time.monotonic()
                job = api.job(id, limit=1, wait=round(min(max(left, 0), 30), 3))
                seen = job["tasks"][0] if is_task(id) else job
                if seen["state"] in FINAL:
                    whole = job if job["count"] == 1 else api.whole_job(id)
                    return msgspec.convert(whole, JobView)
                if left <= 0:
                    raise TimeoutError(f"{seen['id']} is still {seen['state']}")

    def cancel(self, id: str) -> bool:
        """Returns whether there was anything to cancel. It does not wait for tasks to stop."""
        with self._api() as api:
            return api.cancel(id)

    def logs(self, id: str, follow: bool = False, attempt: int | None = None) -> Iterator[LogChunk]:
        """What a job's tasks have written or, with `follow`, all until they end."""
        with self._api() as api:
            reader = Reader(api, id, attempt)
            yield from reader.follow() if follow else reader.so_far()

    def executor(self, **options: Unpack[Options]) -> JobExecutor:
        """A `concurrent.futures.Executor` that runs each call as a job with these options."""
        if odd := options.keys() - (Options.__optional_keys__ - {"count", "gang"}):
            raise BadInput(f"an executor takes no option {', '.join(sorted(odd))}")
        with self._api() as api:
            return JobExecutor(self._api, prepared(api, options))

    @contextmanager
    def _api(self) -> Iterator[Api]:
        with self._lock:
            api = self._idle.pop() if self._idle else None
        if self._url:
            api = api or Api(self._url, self._token or own_token(self._state))
        elif api is None or not api.is_at(self._state):  # a restart may have moved its port
            if api:
                api.close()
            api = Api.at(self._state, self._token)
        try:
            yield api
        finally:
            with self._lock:
                self._idle.append(api)


def prepared(api: Api, spec: Mapping[str, Any]) -> Json:
    """As the API takes it: JSON, with the folder absolute or uploaded."""
    try:
        job: Json = json.loads(json.dumps(spec, default=_plain))
    except (TypeError, ValueError) as error:
        raise BadInput(f"the job cannot be sent: {error}") from None
    return api.with_folders(job)


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else os.fspath(value)  # type: ignore[call-overload]
