"""The client's end of an interactive session: a task's own, or that of an `exec`.

Reading, writing and keeping the session alive each take a thread and a connection. Every request
is safe to repeat, so all three ride out a restart of the scheduler.
"""

import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial

import msgspec

from raykorn.cluster.client.api import Api, canonical_id
from raykorn.cluster.client.input import Input
from raykorn.cluster.client.outage import RETRY_DELAY, despite_outage
from raykorn.protocol.errors import NotFound, RaykornError, SessionLost, Unavailable
from raykorn.protocol.jobs import Window
from raykorn.protocol.views import JobView, SessionStarted, SessionView

KEEP_ALIVE = 15  # seconds that each request is held; a node's lease lasts four times as long

Write = Callable[[str, bytes], None]  # takes a stream's name, and its next bytes
OutageContext = Callable[[], AbstractContextManager[object]]  # is entered while the API is down


class Session:
    def __init__(self, api: Api, task: str, name: str) -> None:
        self._api = api
        self._task = task
        self.path = f"/jobs/{task}/sessions/{name}"
        self._stopped = threading.Event()  # ends the thread that sends input
        self._input: Input | None = None
        self._has_sent = False
        self._input_error: RaykornError | None = None

    @classmethod
    def start_exec(
        cls, api: Api, id: str, command: list[str], pty: Window | None, term: str = ""
    ) -> "Session":
        body = {"command": command, "pty": pty and window_json(pty), "term": term}
        key = {"Idempotency-Key": uuid.uuid4().hex}
        reply = api.call("POST", f"/jobs/{canonical_id(id)}/exec", body, key)
        started = msgspec.convert(reply, SessionStarted)
        return cls(api, started.task, started.session)

    @classmethod
    def of_first_task(cls, api: Api, job: JobView) -> "Session | None":
        """That of its current attempt, once that has started."""
        if job.tasks and (task := job.tasks[0]).id == f"{job.id}.0" and task.started is not None:
            return cls(api, task.id, str(task.attempt))
        return None

    def copy_output(self, write: Write, during_outage: OutageContext = nullcontext) -> int:
        """Until the process ends. Returns its exit code."""
        offset = 0
        while True:
            try:
                state = self._read(offset, during_outage)
            except NotFound:
                self.check_input()
                raise SessionLost(f"the session on {self._task} was lost") from None
            for stream, data in state.output:
                write(stream, data)
            if state.code is not None:
                return state.code
            offset = state.offset

    def send_input(self, input: Input) -> None:
        """In the background. If the input fails, the process is ended rather than given a part."""
        self._input = input
        threading.Thread(target=self._send_input, args=(input,), daemon=True).start()

    def check_input(self) -> None:
        if self._input_error:
            raise RaykornError(f"{self._task} was stopped: {self._input_error}")

    def stop_input(self) -> None:
        self._stopped.set()

    def finish_input(self) -> None:
        """The process has ended. If it read any of the input, that is not left for others."""
        self.stop_input()
        if self._input and self._input.is_peeking and self._has_sent:
            with suppress(NotFound):
                if self._post(self._api, "await-reader").has_reader:
                    self._input.consume()

    def resize(self, window: Window) -> None:
        """Any thread may call this."""
        with suppress(RaykornError), self._api.clone() as api:
            self._post(api, "resize", json.dumps(window_json(window)).encode())

    def close(self) -> None:
        """End the process, if it still runs. Any thread may call this."""
        self.stop_input()
        with suppress(RaykornError), self._api.clone() as api:
            api.call("DELETE", self.path)

    def _read(self, offset: int, during_outage: OutageContext) -> SessionView:
        while True:
            try:
                reply = self._api.send("POST", f"{self.path}/read?offset={offset}", b"")
                return msgspec.json.decode(reply, type=SessionView)
            except Unavailable:
                time.sleep(RETRY_DELAY)
            # A read may wait for output, so a quicker request tells when the outage is over.
            renew = partial(self._api.call, "POST", f"{self.path}/keep-alive")
            with ExitStack() as outage:
                despite_outage(self._api, renew, partial(outage.enter_context, during_outage()))

    def _send_input(self, input: Input) -> None:
        offset = 0
        try:
            with self._api.clone() as api:
                while not self._stopped.is_set():
                    data, last = input.piece_at(offset, 0 if offset and input.is_peeking else 1)
                    if data or last:
                        self._has_sent = True
                        state = self._post(api, f"write?offset={offset}&last={int(last)}", data)
                    elif offset and input.is_peeking:
                        state = self._post(api, "await-reader")
                    else:
                        continue
                    if state.has_reader:
                        input.consume()
                    if state.input_closed:
                        return
                    offset = state.received
        except NotFound:  # the process has ended
            pass
        except RaykornError as error:
            self._input_error = error
            self.close()

    def _post(self, api: Api, action: str, body: bytes = b"") -> SessionView:
        reply = despite_outage(api, partial(api.send, "POST", f"{self.path}/{action}", body))
        return msgspec.json.decode(reply, type=SessionView)


class PipedInput:
    """Gives each attempt of a job's first task the same input, from its beginning."""

    def __init__(self, api: Api, input: Input) -> None:
        self._api = api
        self._input = input
        self._session: Session | None = None

    def on_poll(self, job: JobView) -> None:
        """Call this with each new view of the job."""
        previous, session = self._session, Session.of_first_task(self._api, job)
        if previous:
            previous.check_input()
        if session and not (previous and previous.path == session.path):
            if previous:
                previous.stop_input()
            self._session = session
            session.send_input(self._input)

    def finish(self) -> None:
        if self._session:
            self._session.finish_input()


@contextmanager
def kept_alive(api: Api, path: str) -> Iterator[None]:
    """Keep a job or a session alive. Should this process die, the API sees it at once."""
    done = threading.Event()

    def keep() -> None:
        with suppress(RaykornError), api.clone() as own:
            request = partial(own.call, "POST", f"{path}/keep-alive?wait={KEEP_ALIVE}")
            while despite_outage(own, lambda: not done.is_set() and request()["alive"]):
                pass

    threading.Thread(target=keep, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def wait_for_first_task(
    api: Api, id: str, on_poll: Callable[[JobView], None] = lambda job: None
) -> Session | None:
    """Its session, or None if the job ends before that task has started."""
    pause = 0.0
    while True:
        job = despite_outage(api, partial(api.job_view, id, limit=1, wait=pause))
        on_poll(job)
        if (session := Session.of_first_task(api, job)) or job.finished is not None:
            return session
        pause = min(pause + 0.02, 0.5)


def window_json(window: Window) -> dict[str, int]:
    return {"rows": window[0], "columns": window[1]}
