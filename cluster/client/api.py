"""Requests to the HTTP API. It imports little, so that commands start quickly.

Most methods return the reply's JSON as it came, because `--json` prints exactly that. Code that
reads a reply's fields first converts it to its type in `protocol/views.py`.
"""

import hashlib
import json
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict
from urllib.parse import urlencode

import msgspec
from typing_extensions import Self

from raykorn.cluster.client.transport import Reply, Transport
from raykorn.cluster.statedir import StateDir, own_name
from raykorn.protocol.errors import (
    BadInput,
    Forbidden,
    NotFound,
    StillStarting,
    Unavailable,
)
from raykorn.protocol.jobs import job_id, parse_id, task_id
from raykorn.protocol.views import DefaultsView, JobView

PAGE = 1000  # the most items that the API returns at once
MAX_WAIT = 30  # the most seconds that we ask the API to hold a request for a job's end
RECOVERY_TIMEOUT = 600.0  # how long a cancel is repeated while the shim recovers its tasks
REMEMBER_FOR = 5.0  # seconds; it spares a stream of submissions two requests each
SMALL_UPLOAD = 2**16  # below this many bytes, sending is cheaper than asking whether it is there

_split_list = msgspec.json.Decoder(list[msgspec.Raw]).decode

Json = dict[str, Any]


class Receipt(TypedDict):
    """The reply to a submission."""

    id: str
    queue: str
    warnings: list[str]


class LogRange(NamedTuple):
    offset: int  # beyond the offset that was asked for, if the size cap dropped the bytes between
    data: bytes
    loss: str  # why some of the job's output is missing, other than for a stream's own cap


def own_token(state: StateDir) -> str:
    """The caller's token: RAYKORN_TOKEN, or else the cluster owner's from the state folder."""
    if token := os.environ.get("RAYKORN_TOKEN", "").strip():
        return token
    # Every task can read the owner's file. Another user's task must not become admin by accident.
    job = os.environ.get("RAYKORN_JOB_ID")
    if job and os.environ.get("RAYKORN_JOB_USER") != own_name():
        raise Forbidden(
            f"{job} is not the cluster owner's job, so it does not get their token;"
            " give it yours with `--env RAYKORN_TOKEN`"
        )
    try:
        return state.token.read_text().strip()
    except OSError:
        raise Unavailable(
            f"there is no token in {state.path}; run `raykorn up`, or set RAYKORN_TOKEN"
        ) from None


class Api:
    """One connection to the API, for one thread at a time."""

    def __init__(self, url: str, token: str, pinned_certificate: str = "") -> None:
        """`url` may list a leader and its standbys, with commas between.

        With `pinned_certificate`, the server's own, no other certificate is trusted.
        """
        if not (token.isascii() and token.isprintable()):
            raise BadInput("RAYKORN_TOKEN has characters that no token has")
        self.token = token
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._state: StateDir | None = None  # the folder in which the scheduler was found
        # What the scheduler has said or has got, until the monotonic time `_remembered_until`.
        self._defaults: DefaultsView | None = None
        self._last_upload = ""
        self._remembered_until = 0.0
        self._connect_to(url, pinned_certificate)

    def _connect_to(self, url: str, pinned_certificate: str) -> None:
        self._pinned_certificate = pinned_certificate
        self._transport = Transport(url, pinned_certificate)

    @property
    def url(self) -> str:
        """Of several, the one that answered last."""
        return self._transport.urls[0]

    @classmethod
    def find(cls) -> "Api":
        """The scheduler that RAYKORN_URL names, or else the one in the state folder."""
        state = StateDir()
        if url := os.environ.get("RAYKORN_URL"):
            return cls(url, own_token(state))
        return cls.at(state)

    @classmethod
    def at(cls, state: StateDir, token: str | None = None) -> "Api":
        """The scheduler that runs in this state folder."""
        url, certificate = _address_in(state)
        api = cls(url, token or own_token(state), certificate)
        api._state = state
        return api

    def clone(self) -> "Api":
        """Another connection to the same scheduler, for another thread."""
        api = Api(",".join(self._transport.urls), self.token, self._pinned_certificate)
        api._state = self._state
        return api

    def find_again(self) -> None:
        """After an outage. A scheduler that was found in its state folder may have a new port."""
        if self._state:
            address = _address_in(self._state)
            self.close()
            self._connect_to(*address)

    def is_at(self, state: StateDir) -> bool:
        """Whether the state folder's scheduler still has this address and certificate."""
        try:
            return (
                state.is_locked()
                and state.api_url.read_text() == self.url
                and _local_certificate(state, self.url) == self._pinned_certificate
            )
        except OSError:
            return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def submit(
        self, job: Json, submitted_from: str = "", call: str = "", key: str = "", **extras: object
    ) -> Receipt:
        """`job` has a job file's keys. `submit` in `cluster/api/routes/jobs.py` receives it."""
        body: Json = {"job": job, "submitted_from": submitted_from, "call": call}
        body |= {name: value for name, value in extras.items() if value}  # a release lacks these
        headers = {"Idempotency-Key": key or uuid.uuid4().hex, **_trace_headers()}
        receipt: Receipt = self.call("POST", "/jobs", body, headers)
        return receipt

    def defaults(self) -> DefaultsView | None:
        """None if the scheduler is of a release that has none."""
        self._forget_if_old()
        if self._defaults is None:
            with suppress(NotFound):
                self._defaults = msgspec.convert(self.call("GET", "/defaults"), DefaultsView)
        return self._defaults

    def _forget_if_old(self) -> None:
        if self._remembered_until < (now := time.monotonic()):
            self._defaults, self._last_upload = None, ""
            self._remembered_until = now + REMEMBER_FOR

    def dry_run(self, job: Json) -> Json:
        reply: Json = self.call("POST", "/dry-runs", {"job": job})
        return reply

    def with_folders(self, job: Json) -> Json:
        """The job with its `cwd` made absolute, or its `working_dir` uploaded."""
        cwd, working_dir = job.get("cwd"), job.get("working_dir")
        if cwd and isinstance(cwd, str):
            return job | {"cwd": os.path.abspath(os.path.expanduser(cwd))}
        if working_dir and isinstance(working_dir, str):
            from raykorn.cluster.client.packing import pack

            return job | {"working_dir": self.upload(pack(Path(working_dir).expanduser()))}
        return job

    def upload(self, data: bytes) -> str:
        """Returns the digest by which a job refers to the upload."""
        digest = hashlib.sha256(data).hexdigest()
        if len(data) < SMALL_UPLOAD or not self.has_upload(digest):
            self.send("PUT", f"/uploads/{digest}", data)
        return digest

    def upload_once(self, data: bytes) -> str:
        """`upload`, for what many submissions in a row have in common."""
        self._forget_if_old()
        if self._last_upload != hashlib.sha256(data).hexdigest():
            self._last_upload = self.upload(data)
        return self._last_upload

    def has_upload(self, digest: str) -> bool:
        """Asking counts as a use of the upload, and so delays its deletion."""
        return bool(self.call("GET", f"/uploads/{digest}")["present"])

    def resolve(self, name: str) -> str:
        """The id for a job's or task's id, a Kubernetes application or a `namespace/pod`."""
        try:
            return canonical_id(name)
        except NotFound:
            query = urlencode({"name": name}, errors="replace")
            return str(self.call("GET", f"/ids?{query}")["id"])

    def job(
        self, id: str, *, offset: int = 0, limit: int = PAGE, wait: float = 0, history: bool = False
    ) -> Json:
        """The job with one page of its tasks, or with the one task that `id` names.

        The reply is held for up to `wait` seconds, until the job or task has ended.
        """
        query = urlencode({"offset": offset, "limit": limit, "wait": wait, "history": int(history)})
        job: Json = self.call("GET", f"/jobs/{canonical_id(id)}?{query}")
        return job

    def job_view(self, id: str, *, offset: int = 0, limit: int = PAGE, wait: float = 0) -> JobView:
        """`job`, as its type."""
        return msgspec.convert(self.job(id, offset=offset, limit=limit, wait=wait), JobView)

    def paged_job(self, id: str) -> Json:
        """`job`, with an iterator for its `tasks` that fetches further pages as it goes."""
        job = self.job(id, history=True)

        def tasks() -> Iterator[Json]:
            yield from job["tasks"]
            for offset in range(PAGE, 0 if is_task(id) else job["count"], PAGE):
                yield from self.job(id, offset=offset)["tasks"]

        return job | {"tasks": tasks()}

    def whole_job(self, id: str) -> Json:
        """The job with all its tasks, or with the one task that `id` names."""
        job = self.paged_job(id)
        return job | {"tasks": list(job["tasks"])}

    def whole_job_view(self, id: str) -> JobView:
        """`whole_job`, as its type."""
        return msgspec.convert(self.whole_job(id), JobView)

    def jobs(self, finished: bool, with_tasks: bool, **filters: str) -> Iterator[Json]:
        """The unfinished jobs, or all. `with_tasks` adds the first page of each one's tasks."""
        return map(json.loads, self.encoded_jobs(finished, with_tasks, **filters))

    def encoded_jobs(self, finished: bool, with_tasks: bool, **filters: str) -> Iterator[bytes]:
        """`jobs`, each as the JSON that came. To print that is far cheaper than to decode it."""
        tasks = PAGE if with_tasks else 0
        fields = {"all": int(finished), "tasks": tasks, "short": 1, **filters}
        query: str | None = urlencode(fields, errors="replace")
        while query:
            response, body = self._request("GET", f"/jobs?{query}", None, {})
            yield from map(bytes, self._decode(body, _split_list))
            link = re.match(r"<\?(.*?)>", response.getheader("Link", ""))
            query = link[1] if link else None

    def states(self, ids: list[str]) -> dict[str, str | None]:
        """The state of each job, or None for one that is no longer kept."""
        states: dict[str, str | None] = {}
        for first in range(0, len(ids), PAGE):
            states |= self.call("POST", "/states", {"ids": ids[first : first + PAGE]})
        return states

    def cancel(self, id: str, timeout: float = RECOVERY_TIMEOUT) -> bool:
        """Returns whether there was anything to cancel. It waits for a shim that is starting."""
        return bool(self.post_once(f"/jobs/{canonical_id(id)}/cancel", None, timeout)["cancelled"])

    def post_once(self, path: str, body: object, timeout: float = RECOVERY_TIMEOUT) -> Any:
        """It is repeated while the shim starts, under one idempotency key."""
        deadline, headers = time.monotonic() + timeout, {"Idempotency-Key": uuid.uuid4().hex}
        while True:
            try:
                return self.call("POST", path, body, headers)
            except StillStarting:
                if time.monotonic() > deadline:
                    raise

    def log(self, task: str, attempt: int, stream: str, offset: int) -> LogRange:
        """The next bytes of a log that are kept, from `offset` on."""
        query = urlencode({"attempt": attempt, "stream": stream, "offset": offset})
        response, data = self._request("GET", f"/jobs/{task}/log?{query}", None, {})
        start = int(response.getheader("Log-Offset", offset))
        return LogRange(start, data, response.getheader("Log-Loss", ""))

    def status(self) -> Json:
        status: Json = self.call("GET", "/status")
        return status

    def queues(self) -> list[Json]:
        return self._all_pages("/queues")

    def nodes(self) -> list[Json]:
        return self._all_pages("/nodes")

    def admin_log(self, since: float = 0) -> Iterator[Json]:
        """The entries from this Unix time on, oldest first."""
        after = 0
        while page := self.call("GET", f"/admin-log?{urlencode({'since': since, 'after': after})}"):
            yield from page
            after = page[-1]["id"]

    def call(
        self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> Any:
        """Send JSON to a route below `/v1`, and return the JSON of its reply."""
        data = None if body is None else json.dumps(body).encode()
        return self._decode(self._request(method, path, data, headers or {})[1])

    def send(self, method: str, path: str, data: bytes) -> bytes:
        """`call`, with bytes each way."""
        return self._request(method, path, data, {"Content-Type": "application/octet-stream"})[1]

    def _decode(self, reply: bytes, decode: Callable[[bytes], Any] = json.loads) -> Any:
        try:
            return decode(reply)
        except (ValueError, msgspec.DecodeError):
            raise Unavailable(f"what answers at {self.url} is not Raykorn") from None

    def _all_pages(self, path: str) -> list[Json]:
        items: list[Json] = []
        while True:
            page = self.call("GET", f"{path}?offset={len(items)}")
            items += page
            if len(page) != PAGE:
                return items

    def _request(
        self, method: str, path: str, body: bytes | None, extra_headers: dict[str, str]
    ) -> Reply:
        return self._transport.request(method, path, body, self._headers | extra_headers)


def _address_in(state: StateDir) -> tuple[str, str]:
    """The URL of the scheduler that runs in this folder, and its certificate if it has one."""
    # Another program may have taken a dead supervisor's port, and must not be sent the token.
    if not state.is_locked():
        raise Unavailable(
            f"the scheduler is not running in {state.path}; start it with `raykorn up`"
        )
    try:
        url = state.api_url.read_text()
        return url, _local_certificate(state, url)
    except OSError:
        raise Unavailable("the scheduler is starting or stopping; try again shortly") from None


def _local_certificate(state: StateDir, url: str) -> str:
    return state.api_cert.read_text() if url.startswith("https:") else ""


def _trace_headers() -> dict[str, str]:
    """The caller's current span if it uses OpenTelemetry, or else the one in TRACEPARENT."""
    traceparent = os.environ.get("TRACEPARENT", "")
    if tracing := sys.modules.get("opentelemetry.trace"):
        span = tracing.get_current_span().get_span_context()
        if span.is_valid:
            traceparent = f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    return {"traceparent": traceparent} if re.fullmatch(r"[0-9a-f-]+", traceparent) else {}


def current_folder() -> str:
    """The submitter's folder, or nothing if it was deleted or its name is not UTF-8."""
    try:
        return os.getcwd().encode().decode()
    except (OSError, UnicodeError):
        return ""


def is_on(switch: object) -> bool:
    """Whether the API will read this value, which may be a job file's text, as true."""
    return str(switch).lower() in ("true", "t", "yes", "y", "on", "1")


def bounded_wait(seconds_left: float) -> float:
    """The `wait` for one request of a caller who has this many seconds left."""
    return round(min(max(seconds_left, 0), MAX_WAIT), 3)


def canonical_id(id: str) -> str:
    """`job-7` for `7`, and `job-7.0` for `7.0`."""
    number, index = parse_id(id)
    return job_id(number) if index is None else task_id(job_id(number), index)


def is_task(id: str) -> bool:
    return parse_id(id)[1] is not None
