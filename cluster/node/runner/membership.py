"""Until when a node is known to have been part of its cluster, from the answers of Ray's GCS.

An answer counts from when it was asked for, so a late one proves no more than it should. Every
answer that says "alive" was asked for before Ray declared the node dead, and the shim begins its
own wait only after that. So the node's `fence_after` always ends before the shim's.

While a standby waits on another Ray cluster, this GCS could go on saying "alive" after a takeover.
The leader then keeps changing a key in the GCS, and only those changes count as word. The latest
never does, since a deposed leader's last write may have been held up for any length of time.
"""

from __future__ import annotations

import math
import time
from typing import NamedTuple


class Answer(NamedTuple):
    asked_at: float  # by `clock`
    is_alive: bool
    lease: str  # the leader's key; empty unless a standby waits on another Ray cluster


class Membership:
    def __init__(self) -> None:
        self.confirmed_at = -math.inf  # by `clock`
        self._last: Answer | None = None
        self._changed_after = -math.inf  # the key's latest change came after this time

    def add(self, answer: Answer) -> None:
        last, self._last = self._last, answer
        if not answer.is_alive:
            self.confirmed_at = -math.inf
        elif not answer.lease:
            self.confirmed_at = answer.asked_at
        elif last and last.lease != answer.lease:
            self.confirmed_at = max(self.confirmed_at, self._changed_after)
            self._changed_after = last.asked_at


def clock() -> float:
    """Monotonic time that goes on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def lease_key(owner: str) -> str:
    return f"raykorn-{owner}-lease"


def fence_socket(owner: str) -> str:
    """With a node's id after it, the name of the socket of `ray_workers.py`."""
    return f"raykorn-{owner}-"


def heartbeat_interval(fence_after: float) -> float:
    return min(fence_after / 20, 3.0)


def heartbeat_timeout(fence_after: float) -> float:
    return min(fence_after / 5, 10.0)
