"""Answers `wire.SessionRequest`s. A read waits for output, a write for space, and so on."""

from __future__ import annotations

import base64
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from .session import LEASE, Session
from .tasks import Tasks

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

MAX_WAIT = 10.0


class Waiting(NamedTuple):
    request: wire.SessionRequest
    connection: socket.socket
    deadline: float  # monotonic time at which to answer it anyway


class SessionRequests:
    def __init__(self, tasks: Tasks, reply: Callable[[socket.socket, wire.Reply], None]) -> None:
        self._tasks = tasks
        self._sessions = tasks.sessions
        self._reply = reply
        self._waiting: dict[tuple[str, str], Waiting] = {}  # by session's name and action

    def add(self, request: wire.SessionRequest, connection: socket.socket, now: float) -> None:
        name, action = request["session"], request["action"]
        if action == "exec" and name not in self._sessions.by_name:
            task = self._tasks.running.get(request["key"])
            if task and not task.outcome:
                self._sessions.start_exec(name, task, request["exec"])
        if (session := self._sessions.by_name.get(name)) is None:
            self._reply(connection, {"state": None})
            return
        session.lease = LEASE
        if action == "read":
            session.acknowledge(request["offset"])
        elif action == "resize":
            session.resize(request["window"])
        elif action == "close":
            self._tasks.end_session(name)
        if action not in ("read", "write", "await-reader"):
            self._reply(connection, {"state": session.state(with_output=False)})
            return
        # Only one of each waits, so that no client can use up the agent's calls.
        if older := self._waiting.get((name, action)):
            self._reply(older.connection, {"state": session.state(with_output=False)})
        self._waiting[name, action] = Waiting(request, connection, now + MAX_WAIT)

    def answer(self, now: float) -> None:
        self._sessions.finish_flushed(now)
        for (name, action), (request, connection, deadline) in list(self._waiting.items()):
            session = self._sessions.by_name.get(name)
            if session is None or _try(request, session) or deadline <= now:
                del self._waiting[name, action]
                state = session.state(with_output=action == "read") if session else None
                self._reply(connection, {"state": state})


def _try(request: wire.SessionRequest, session: Session) -> bool:
    """Returns whether the request has been met."""
    if request["action"] == "read":
        return session.has_news
    if request["action"] == "await-reader":
        return session.has_reader() or session.is_input_closed
    if has_space := session.takes_input:
        session.write(request["offset"], base64.b64decode(request["data"]), request["last"])
    return has_space
