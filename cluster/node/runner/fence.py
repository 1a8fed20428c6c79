"""Fencing: a node that has had no word of its cluster for `fence_after` must run nothing.

Theory of operation
-------------------
The word comes from Ray's GCS, through the process of `heartbeat.py`, and so does not depend on the
scheduler. `membership.py` says what counts as word. Each start names its `fence_after`, which the
shim has journalled, and the node keeps to the shortest among its attempts.

Without word, a start waits in its slot. Once `fence_after` has passed, `Tasks` kills what runs, and
reports all as lost. Should the runner fail to do so within `KILL_DELAY`, because it is frozen, the
kernel kills it and its tasks: see `kill_switch.py`.
"""

from __future__ import annotations

import json
import logging
import math
import os
import selectors
import signal
import socket
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from .folder import SHIPPED_CODE
from .kill_switch import GroupKiller, KillTimer
from .membership import Answer, Membership, clock, heartbeat_interval, lease_key
from .procfs import OWNER
from .raylet import Raylet
from .running import RunningTask

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

KILL_DELAY = 1.0

log = logging.getLogger(__name__)


class Heartbeat:
    """Keeps the process of `heartbeat.py` running, and takes its answers."""

    def __init__(
        self, selector: selectors.BaseSelector, raylet: Raylet, owner: str, node: str
    ) -> None:
        self._selector = selector
        self._arguments = [raylet.gcs_address, raylet.node_id, lease_key(owner)]
        self._mark = {OWNER: f"{owner}/heartbeat/{node}"}
        self.membership = Membership()
        self.pid = 0  # or 0 if there is no process
        self._fence_after = math.inf  # the one that sets its pace
        self._next_start_at = 0.0

    def keep_running(self, fence_after: float) -> None:
        if self.pid and fence_after < self._fence_after:
            self.stop()
        elif not self.pid and self._next_start_at <= clock():
            self._fence_after = fence_after
            self._next_start_at = clock() + heartbeat_interval(fence_after)
            try:
                self._start()
            except OSError as error:
                log.warning("cannot start the heartbeat: %s", error)

    def stop(self) -> None:
        if self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def _start(self) -> None:
        module = f"{__package__.partition('.')[0]}.heartbeat"
        command = [sys.executable, "-m", module, *self._arguments, str(self._fence_after)]
        path = ":".join(filter(None, [str(SHIPPED_CODE), os.environ.get("PYTHONPATH")]))
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            files = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
            env = os.environ | self._mark | {"PYTHONPATH": path}
            self.pid = os.posix_spawn(sys.executable, command, env, file_actions=files)
        self._selector.register(ours, selectors.EVENT_READ, lambda: self._receive(ours))

    def _receive(self, connection: socket.socket) -> None:
        if line := connection.recv(4096):
            self.membership.add(Answer(*json.loads(line)))
        else:
            self._selector.unregister(connection)
            connection.close()
            self.pid = 0


class Fence:
    def __init__(self, heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat
        self.after = math.inf  # the shortest `fence_after` of the attempts that run or are queued
        self._expected = math.inf  # that of the starts to come
        self._needed_since = 0.0  # when the first of those attempts came
        self._timer: KillTimer | None = None
        self._killers: dict[str, GroupKiller] = {}  # by the key of each running attempt

    @property
    def allows_starts(self) -> bool:
        return self.after == math.inf or clock() < self._deadline

    @property
    def _deadline(self) -> float:
        return self.heartbeat.membership.confirmed_at + self.after

    def expect(self, fence_after: float) -> None:
        """The heartbeat takes a second to load, so it starts ahead of the first attempt."""
        self._expected = fence_after or math.inf

    def add_queued(self, start: wire.Start) -> None:
        if fence_after := start.get("fence_after"):
            if self.after == math.inf:
                self._needed_since = clock()
            self.after, self._expected = min(self.after, fence_after), fence_after

    def add_running(self, task: RunningTask) -> None:
        if "fence_after" in task.start:
            self._killers[task.key] = killer = GroupKiller()
            killer.cover([task.pid])
            self._set_timer()

    def remove(self, key: str) -> None:
        if killer := self._killers.pop(key, None):
            killer.cover([])

    def tick(self, running: Collection[RunningTask], queued: list[wire.Start]) -> bool:
        """Returns whether the time has come to end all attempts."""
        starts = [*(task.start for task in running), *queued]
        self.after = min((start.get("fence_after", math.inf) for start in starts), default=math.inf)
        if (pace := min(self.after, self._expected)) < math.inf:
            self.heartbeat.keep_running(pace)
        for task in running:
            if killer := self._killers.get(task.key):
                killer.cover([task.pid, *task.meter.groups])
        if self.allows_starts:
            self._set_timer()
            return False
        return bool(self._killers) or clock() >= self._needed_since + self.after

    def note_fenced(self) -> None:
        """All attempts have been ended."""
        self.after = math.inf
        self._set_timer()

    def _set_timer(self) -> None:
        if self._killers:
            self._timer = self._timer or KillTimer()
        if self._timer:
            self._timer.set(self._deadline + KILL_DELAY if self._killers else None)
