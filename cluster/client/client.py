"""The Python client. docs/python.md is its manual."""

import json
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any
from urllib.parse import urlencode
from warnings import warn

import msgspec
from typing_extensions import Self, Unpack

from raykorn.cluster.client import controls
from raykorn.cluster.client.api import Api, Json, bounded_wait, current_folder, is_task, own_token
from raykorn.cluster.client.bounded_executor import BoundedExecutor
from raykorn.cluster.client.executor import JobExecutor
from raykorn.cluster.client.export import upload_environment
from raykorn.cluster.client.follow import LogChunk, LogReader
from raykorn.cluster.client.hints import hints
from raykorn.cluster.client.input import Input
from raykorn.cluster.client.session import Session, kept_alive, wait_for_first_task
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import BadInput, JobFailed
from raykorn.protocol.jobs import DEFAULT_WINDOW, FINAL
from raykorn.protocol.options import OPTIONS, Amount, JobOptions, PathName
from raykorn.protocol.views import AdminEntryView, IdleGpus, JobView, NodeView, QueueView


class Client:
    """With no arguments, it finds the scheduler as the `raykorn` command does. Thread-safe."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._url = url or os.environ.get("RAYKORN_URL")
        self._token = token
        self._state = StateDir()
        self._idle: list[Api] = []  # connections that no thread is using
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close its connections. Jobs keep running."""
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def submit(self, command: Sequence[PathName], **options: Unpack[JobOptions]) -> str:
        """Queue a command, given as an argument list. Returns the job's id."""
        return self.submit_spec({"command": command, **options})

    def submit_spec(self, spec: Mapping[str, Any] | PathName) -> str:
        """Queue a job file, or a mapping with a job file's keys. Returns the job's id."""
        if not isinstance(spec, Mapping):
            from raykorn.protocol.jobfile import read_job_file

            spec = read_job_file(Path(spec), {})
        with self._api() as api:
            job = _as_json(spec)
            slips, job = hints(api, job), api.with_folders(job)
            receipt = api.submit(job, current_folder(), environment=upload_environment(api, job))
        for warning in (*slips, *receipt["warnings"]):
            warn(f"{receipt['id']}: {warning}", stacklevel=2)
        return receipt["id"]

    def job(self, id: str) -> JobView:
        """A job with all its tasks. For a task's id, its job with that task alone."""
        with self._api() as api:
            return api.whole_job_view(id)

    def jobs(
        self,
        finished: bool = False,
        *,
        mine: bool = False,
        user: str | None = None,
        queue: str | None = None,
        state: str | None = None,
        name: str | None = None,
        node: str | None = None,
    ) -> list[JobView]:
        """The unfinished jobs, or all, that match every filter. They are without their tasks."""
        with self._api() as api:
            filters = controls.job_filters(
                api, mine, user=user, queue=queue, state=state, name=name, node=node
            )
            return msgspec.convert(list(api.jobs(finished, False, **filters)), list[JobView])

    def wait(self, id: str, timeout: float | None = None) -> JobView:
        """Returns the job once it has ended, in any state. Raises TimeoutError."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with self._api() as api:
            while True:
                seconds_left = deadline - time.monotonic()
                reply = api.job(id, limit=1, wait=bounded_wait(seconds_left), history=True)
                job = msgspec.convert(reply, JobView)
                awaited = job.tasks[0] if is_task(id) else job
                if awaited.state in FINAL:
                    return job if job.count == 1 else api.whole_job_view(id)
                if seconds_left <= 0:
                    raise TimeoutError(f"{awaited.id} is still {awaited.state}")

    def cancel(self, id: str) -> bool:
        """Returns whether there was anything to cancel. It does not wait for tasks to stop."""
        with self._api() as api:
            return api.cancel(id)

    def hold(self, id: str) -> bool:
        """Start no more of a job's tasks. Returns False if it was held already, or has ended."""
        with self._api() as api:
            return controls.control(api, "hold", id)

    def release(self, id: str) -> bool:
        """Returns whether the job was held."""
        with self._api() as api:
            return controls.control(api, "release", id)

    def requeue(self, id: str) -> bool:
        """Stop a job's running tasks, or one task, to wait again. Returns whether any ran."""
        with self._api() as api:
            return controls.control(api, "requeue", id)

    def update(
        self,
        id: str,
        *,
        priority: int | None = None,
        time_limit: Amount | None = None,
        queue: str | None = None,
        max_running: int | None = None,
    ) -> list[str]:
        """Change a job in place. Returns what changed."""
        values = {"priority": priority, "time_limit": time_limit, "queue": queue}
        with self._api() as api:
            return controls.update(api, id, **_as_json(values | {"max_running": max_running}))

    def rerun(self, id: str, failed: bool = False) -> str:
        """Submit a job again, or only its tasks that did not succeed. Returns the new job's id."""
        with self._api() as api:
            receipt = controls.rerun(api, id, failed)
        for warning in receipt["warnings"]:
            warn(f"{receipt['id']}: {warning}", stacklevel=2)
        return receipt["id"]

    def drain(
        self, node: str, reason: str = "", at: float | None = None, wait: bool = False
    ) -> None:
        """Start no more tasks on a node, from now or a Unix time. It can wait until none run."""
        with self._api() as api:
            controls.set_drained(api, node, True, **_as_json({"reason": reason, "at": at}))
            if wait:
                controls.wait_until_drained(api, [node])

    def undrain(self, node: str) -> None:
        with self._api() as api:
            controls.set_drained(api, node, False)

    def nodes(self) -> list[NodeView]:
        with self._api() as api:
            return msgspec.convert(api.nodes(), list[NodeView])

    def queues(self) -> list[QueueView]:
        with self._api() as api:
            return msgspec.convert(api.queues(), list[QueueView])

    def idle_gpus(self, seconds: float = 0) -> list[IdleGpus]:
        """The running tasks whose GPUs have been idle for at least so long."""
        with self._api() as api:
            return msgspec.convert(
                api.call("GET", f"/idle-gpus?{urlencode({'seconds': seconds})}"), list[IdleGpus]
            )

    def logs(self, id: str, follow: bool = False, attempt: int | None = None) -> Iterator[LogChunk]:
        """What a job's tasks have written so far or, with `follow`, until they end."""
        with self._api() as api:
            reader = LogReader(api, id, attempt)
            yield from reader.follow() if follow else reader.so_far()

    def exec(
        self, id: str, command: Sequence[PathName], input: bytes = b"", pty: bool = False
    ) -> CompletedProcess[bytes]:
        """Run a command beside a running task, and return its exit code and its output."""
        arguments = _as_json({"command": command})["command"]
        with self._api() as api:
            session = Session.start_exec(api, id, arguments, DEFAULT_WINDOW if pty else None)
            with kept_alive(api, session.path):
                return _complete(session, arguments, input)

    def attach(self, id: str, input: bytes = b"") -> CompletedProcess[bytes]:
        """Be the terminal of a job that was submitted with `pty`, until the job ends."""
        with self._api() as api:
            if not (job := api.job_view(id, limit=0)).pty:
                raise BadInput(f"{job.id} has no terminal; submit it with pty=True")
            with kept_alive(api, f"/jobs/{job.id}"):
                if (session := wait_for_first_task(api, job.id)) is None:
                    raise JobFailed(f"{job.id} did not start: {self.job(job.id).reason}")
                result = _complete(session, job.command, input)
                self.wait(job.id)
                return result

    def admin_log(self, since: float = 0) -> list[AdminEntryView]:
        """Who changed config, tokens, drains and others' jobs, from this Unix time on."""
        with self._api() as api:
            return msgspec.convert(list(api.admin_log(since)), list[AdminEntryView])

    def executor(
        self, max_workers: int | None = None, **options: Unpack[JobOptions]
    ) -> JobExecutor:
        """A `concurrent.futures.Executor` that runs each call as a job with these options.

        With `max_workers`, at most so many are unfinished at once, and further calls wait here.
        """
        allowed = {name for name, option in OPTIONS.items() if option.for_executor}
        if refused := options.keys() - allowed:
            raise BadInput(f"an executor takes no option {', '.join(sorted(refused))}")
        with self._api() as api:
            job = api.with_folders(_as_json(options))
        if max_workers is None:
            return JobExecutor(self._api, job)
        return BoundedExecutor(self._api, job, max_workers)

    @contextmanager
    def _api(self) -> Iterator[Api]:
        """Borrow an idle connection, or open one."""
        with self._lock:
            api = self._idle.pop() if self._idle else None
        if self._url:
            api = api or Api(self._url, self._token or own_token(self._state))
        elif api is None or not api.is_at(self._state):  # a restart may have changed its port
            if api:
                api.close()
            api = Api.at(self._state, self._token)
        try:
            yield api
        finally:
            with self._lock:
                self._idle.append(api)


def _complete(session: Session, command: list[str], input: bytes) -> CompletedProcess[bytes]:
    output = {"stdout": bytearray(), "stderr": bytearray()}
    try:
        session.send_input(Input.of_bytes(input))
        code = session.copy_output(lambda stream, data: output[stream].extend(data))
    finally:
        session.close()
    return CompletedProcess(command, code, bytes(output["stdout"]), bytes(output["stderr"]))


def _as_json(spec: Mapping[str, Any]) -> Json:
    try:
        job: Json = json.loads(json.dumps(spec, default=_to_json))
    except (TypeError, ValueError) as error:
        raise BadInput(f"the request cannot be sent: {error}") from None
    return job


def _to_json(value: Any) -> object:
    """Convert any mapping, or a path. Raises TypeError for whatever else `json` does not know."""
    return dict(value) if isinstance(value, Mapping) else os.fspath(value)
