"""Talks to the HTTP API. It imports little, so that commands start quickly."""

import hashlib
import http.client
import json
import os
import re
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode, urlsplit

from raykorn.cluster.client.trust import cause_of, context_for
from raykorn.cluster.statedir import StateDir, own_name
from raykorn.protocol.errors import BadInput, Forbidden, NotFound, Unavailable, quote
from raykorn.protocol.jobs import job_id, parse_id, task_id

PAGE = 1000
TIMEOUT = 75.0  # longer than the API waits for anything

Json = dict[str, Any]


def own_token(state: StateDir) -> str:
    if token := os.environ.get("RAYKORN_TOKEN", "").strip():
        return token
    # Every task can read the owner's file, and would act as an admin without meaning to.
    if (job := os.environ.get("RAYKORN_JOB_ID")) and os.environ.get(
        "RAYKORN_JOB_USER"
    ) != own_name():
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
    def __init__(self, url: str, token: str, pinned: str = "") -> None:
        """`pinned` is the server's own certificate, if the caller has it."""
        self.url, self._pinned = url, pinned
        secure = {"context": context_for(pinned)} if url.lower().startswith("https://") else {}
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            kind = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
            self._connection = kind[parts.scheme](
                parts.hostname or "", parts.port, timeout=TIMEOUT, **secure
            )
        except (KeyError, ValueError, http.client.InvalidURL):
            raise BadInput(f"RAYKORN_URL: {quote(url)} is not like http://127.0.0.1:9080") from None
        if not (token.isascii() and token.isprintable()):
            raise BadInput("RAYKORN_TOKEN has characters that no token has")
        self._prefix = parts.path.rstrip("/")
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    @classmethod
    def find(cls) -> "Api":
        """The scheduler that the environment names, or else the one in the state folder."""
        state = StateDir()
        return (
            cls(url, own_token(state)) if (url := os.environ.get("RAYKORN_URL")) else cls.at(state)
        )

    @classmethod
    def at(cls, state: StateDir, token: str | None = None) -> "Api":
        # A dead supervisor's port may be someone else's by now, and must not be sent the token.
        if not state.is_locked():
            raise Unavailable(
                f"the scheduler is not running in {state.path}; start it with `raykorn up`"
            )
        try:
            url = state.api_url.read_text()
            return cls(url, token or own_token(state), _pinned(state, url))
        except OSError:
            raise Unavailable("the scheduler is starting or stopping; try again shortly") from None

    def is_at(self, state: StateDir) -> bool:
        try:
            same = state.is_locked() and state.api_url.read_text() == self.url
            return same and _pinned(state, self.url) == self._pinned
        except OSError:
            return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def submit(self, job: Json, submitted_from: str = "", call: str = "") -> Json:
        body = {"job": job, "submitted_from": submitted_from, "call": call}
        receipt: Json = self.call(
            "POST", "/jobs", body, {"Idempotency-Key": uuid.uuid4().hex, **_trace_context()}
        )
        return receipt

    def with_folders(self, job: Json) -> Json:
        """The job with its `cwd` absolute, and its `working_dir` uploaded."""
        if isinstance(folder := job.get("cwd"), str) and folder:
            return job | {"cwd": os.path.abspath(os.path.expanduser(folder))}
        if isinstance(folder := job.get("working_dir"), str) and folder:
            from raykorn.cluster.client.packing import pack

            return job | {"working_dir": self.upload(pack(Path(folder).expanduser()))}
        return job

    def upload(self, data: bytes) -> str:
        """Returns its digest."""
        path = f"/uploads/{(digest := hashlib.sha256(data).hexdigest())}"
        if len(data) < 2**16 or not self.call("GET", path)["present"]:
            self._request("PUT", path, data, {"Content-Type": "application/octet-stream"})
        return digest

    def resolve(self, name: str) -> str:
        """An id as it is, or that of a Kubernetes application or `namespace/pod`."""
        try:
            return canonical_id(name)
        except NotFound:
            return str(
                self.call("GET", f"/ids?{urlencode({'name': name}, errors='replace')}")["id"]
            )

    def job(self, id: str, **query: float) -> Json:
        """One page of the job's tasks, or the one task that `id` names."""
        job: Json = self.call("GET", f"/jobs/{canonical_id(id)}?{urlencode(query)}")
        return job

    def whole_job(self, id: str) -> Json:
        job = self.job(id)
        while not is_task(id) and len(job["tasks"]) < job["count"]:
            job["tasks"] += self.job(id, offset=len(job["tasks"]))["tasks"]
        return job

    def jobs(self, finished: bool, with_tasks: bool) -> Iterator[Json]:
        query = {"all": int(finished), "tasks": PAGE * with_tasks, "limit": PAGE, "after": 0}
        while True:
            yield from (page := self.call("GET", f"/jobs?{urlencode(query)}"))
            if len(page) < PAGE:
                return
            query["after"] = parse_id(page[-1]["id"])[0]

    def every(self, path: str) -> list[Json]:
        """All pages of the queues or the nodes."""
        found: list[Json] = []
        while len(page := self.call("GET", f"{path}?offset={len(found)}")) == PAGE:
            found += page
        return found + list(page)

    def cancel(self, id: str) -> bool:
        return bool(self.call("POST", f"/jobs/{canonical_id(id)}/cancel")["cancelled"])

    def log(self, task: str, attempt: int, stream: str, offset: int) -> tuple[int, bytes]:
        """The next bytes that are kept, and their offset: beyond ours if some were dropped."""
        query = urlencode({"attempt": attempt, "stream": stream, "offset": offset})
        response, data = self._request("GET", f"/jobs/{task}/log?{query}", None, {})
        return int(response.getheader("Log-Offset", offset)), data

    def call(
        self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> Any:
        data = None if body is None else json.dumps(body).encode()
        _, reply = self._request(method, path, data, headers or {})
        try:
            return json.loads(reply)
        except ValueError:
            raise Unavailable(f"what answers at {self.url} is not Raykorn") from None

    def _request(
        self, method: str, path: str, body: bytes | None, extra: dict[str, str]
    ) -> tuple[http.client.HTTPResponse, bytes]:
        # Every request may be repeated: a submission carries a key that makes it count once.
        for retries_left in (2, 1, 0):
            try:
                self._connection.request(
                    method, f"{self._prefix}/v1{path}", body, self._headers | extra
                )
                response = self._connection.getresponse()
                reply: bytes = response.read()
                break
            except (OSError, http.client.HTTPException) as error:
                self._connection.close()
                if not retries_left or isinstance(error, TimeoutError):
                    cause = cause_of(error, self.url, self._pinned)
                    raise Unavailable(
                        f"cannot reach the scheduler at {self.url}: {cause}"
                    ) from None
            except BaseException:  # Ctrl-C leaves the connection in mid-request
                self._connection.close()
                raise
        if response.status < 300:
            return response, reply
        try:
            message = json.loads(reply)["error"]
        except (ValueError, LookupError, TypeError):
            raise Unavailable(f"{self.url} answered {response.status} {response.reason}") from None
        raise {400: BadInput, 413: BadInput, 403: Forbidden, 404: NotFound}.get(
            response.status, Unavailable
        )(message)


def _pinned(state: StateDir, url: str) -> str:
    return state.api_cert.read_text() if url.startswith("https:") else ""


def _trace_context() -> dict[str, str]:
    """The caller's present span if it uses OpenTelemetry, or else the one that it runs under."""
    headers = {"traceparent": os.environ.get("TRACEPARENT", "")}
    if tracing := sys.modules.get("opentelemetry.trace"):
        span = tracing.get_current_span().get_span_context()
        if span.is_valid:
            headers["traceparent"] = (
                f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
            )
    return headers if re.fullmatch(r"[0-9a-f-]+", headers["traceparent"]) else {}


def here() -> str:
    """The submitter's folder, unless it is gone or its name is no text."""
    try:
        return os.getcwd().encode().decode()
    except (OSError, UnicodeError):
        return ""


def canonical_id(id: str) -> str:
    number, index = parse_id(id)
    return job_id(number) if index is None else task_id(job_id(number), index)


def is_task(id: str) -> bool:
    return parse_id(id)[1] is not None
