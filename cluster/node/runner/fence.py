"""Fencing: a node that has had no word of its cluster for `fence_after` must run nothing.

Theory of operation
-------------------
The word comes from Ray's GCS, through the process of `heartbeat.py`, and so does not depend on the
scheduler. `membership.py` says what counts as word. Each start names its `fence_after`, which the
shim has journalled, and the node keeps to the shortest among its attempts.

Without word, a start waits in its slot. Once `fence_after` has passed, three things stand ready to
kill what runs, each in case the one before is frozen:

    the runner         kills every process, and reports the attempts as lost
    `cleaner.py`       does the killing once the runner is dead, which a timer in the kernel sees to
    `kill_switch.py`   has the kernel kill the process groups that the runner had seen
"""

from __future__ import annotations

import json
import math
import selectors
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from .helper import PACKAGE, Helper
from .kill_switch import GroupKiller, KillTimer
from .membership import Answer, Membership, clock, fence_socket, heartbeat_interval, lease_key
from .ray_workers import RayWorkers
from .raylet import Raylet
from .running import RunningTask

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

KILL_DELAY = 1.0  # how long after the deadline the kernel kills a runner that has not acted
LOAD_TIMEOUT = 10.0  # the least that a new heartbeat gets for importing Ray


class Heartbeat:
    """Keeps the process of `heartbeat.py` running, and takes its answers."""

    def __init__(
        self, selector: selectors.BaseSelector, raylet: Raylet, owner: str, node: str
    ) -> None:
        self.process = Helper(selector, f"{owner}/heartbeat/{node}", self._receive)
        self.membership = Membership()
        self._arguments = [raylet.gcs_address, raylet.node_id, lease_key(owner)]
        self._fence_after = math.inf  # the one that sets its pace
        self._last_sign_at = -math.inf  # of its start or its last answer

    def keep_running(self, fence_after: float) -> None:
        silence = clock() - self._last_sign_at
        if self.process.pid:
            if fence_after < self._fence_after or silence > max(fence_after / 2, LOAD_TIMEOUT):
                self.process.kill()
        elif silence >= heartbeat_interval(fence_after):
            self._fence_after, self._last_sign_at = fence_after, clock()
            self.process.start("-m", f"{PACKAGE}.heartbeat", *self._arguments, str(fence_after))

    def _receive(self, message: bytes) -> None:
        self.membership.add(Answer(*json.loads(message)))
        self._last_sign_at = clock()


class Fence:
    def __init__(
        self, selector: selectors.BaseSelector, folder: Path, raylet: Raylet, owner: str, node: str
    ) -> None:
        self._heartbeat = Heartbeat(selector, raylet, owner, node)
        self._cleaner = Helper(selector, f"{owner}/cleaner/{node}", lambda message: None)
        self._cleaners_arguments = (str(folder), f"{owner}/task/{node}/")
        self._workers = RayWorkers(selector, fence_socket(owner) + raylet.node_id)
        self._timer = KillTimer()
        self._killer = GroupKiller()
        self._running: set[str] = set()  # the keys of the attempts that have a `fence_after`
        self.after = math.inf  # the shortest of those, of the queued attempts' and of the workers'
        self._expected = math.inf  # that of the starts to come
        self._needed_since = 0.0  # when `after` last became finite

    @property
    def helpers(self) -> tuple[int, int]:
        """The pids of the runner's children that are no task's."""
        return self._heartbeat.process.pid, self._cleaner.pid

    @property
    def allows_starts(self) -> bool:
        return self.after == math.inf or clock() < self._deadline

    @property
    def _deadline(self) -> float:
        return self._heartbeat.membership.confirmed_at + self.after

    def expect(self, fence_after: float) -> None:
        """The heartbeat takes a second to load, so it starts ahead of the first attempt."""
        self._expected = fence_after or math.inf

    def add_queued(self, start: wire.Start) -> None:
        if fence_after := start.get("fence_after"):
            self._expected = fence_after
            self._set_after(min(self.after, fence_after))

    def add_running(self, task: RunningTask) -> None:
        if "fence_after" in task.start:
            self._running.add(task.key)
            self._killer.cover(task.key, [task.pid])
            self._timer.set(self._deadline + KILL_DELAY)

    def remove(self, key: str) -> None:
        if key in self._running:
            self._running.remove(key)
            self._killer.cover(key, [])

    def tick(self, running: Collection[RunningTask], queued: list[wire.Start]) -> bool:
        """Returns whether the time has come to end all attempts. The caller then does so."""
        starts = [*(task.start for task in running), *queued]
        times = [start.get("fence_after", math.inf) for start in starts]
        self._set_after(min([*times, *self._workers.fence_after.values()], default=math.inf))
        if (pace := min(self.after, self._expected)) < math.inf:
            self._heartbeat.keep_running(pace)
            if not self._cleaner.pid:
                self._cleaner.start(
                    "-S", "-m", f"{PACKAGE}.runner.cleaner", *self._cleaners_arguments
                )
        for task in running:
            if task.key in self._running:
                self._killer.cover(task.key, [task.pid, *task.meter.groups])
        if self.allows_starts:
            has_processes = self._running or self._workers.fence_after
            self._timer.set(self._deadline + KILL_DELAY if has_processes else None)
            return False
        had_word = self._deadline > self._needed_since  # or else the first may be yet to come
        return bool(self._running) or had_word or clock() >= self._needed_since + self.after

    def finish(self) -> None:
        """All attempts have been ended."""
        self._workers.kill_all()
        self.after = math.inf
        self._timer.set(None)

    def close(self) -> None:
        self._heartbeat.process.kill()
        self._cleaner.kill()

    def _set_after(self, after: float) -> None:
        if self.after == math.inf:
            self._needed_since = clock()
        self.after = after
