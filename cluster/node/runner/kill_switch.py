"""Has the kernel kill what the runner cannot, because it has been frozen or killed itself.

A timer kills the runner, and the runner's death kills its tasks. Neither step needs any process to
run, so they also work on a node whose processes have all been stopped.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import resource
import signal
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

_SIGEV_SIGNAL, _TIMER_ABSTIME = 0, 1
_SIGEVENT_BYTES = 64
MAX_GROUPS = 16  # of one task; each takes two descriptors


class KillTimer:
    """Sends this process SIGKILL. The SIGALRM of `setitimer` would wait while it is stopped."""

    def __init__(self) -> None:
        self._at: float | None = None

    @cached_property
    def _timer(self) -> tuple[ctypes.CDLL, ctypes.c_void_p]:
        librt, id = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
        event = struct.pack("Pii", 0, signal.SIGKILL, _SIGEV_SIGNAL).ljust(_SIGEVENT_BYTES, b"\0")
        if librt.timer_create(time.CLOCK_BOOTTIME, event, ctypes.byref(id)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return librt, id

    def set(self, at: float | None) -> None:
        """`at` is a time of `membership.clock`, or None for never."""
        if at != self._at:
            self._at = at
            seconds, nanoseconds = (0, 0) if at is None else divmod(max(int(at * 1e9), 1), 10**9)
            setting = struct.pack("4l", 0, 0, seconds, nanoseconds)
            librt, id = self._timer
            librt.timer_settime(id, _TIMER_ABSTIME, setting, None)


class GroupKiller:
    """Makes some process groups die with this process.

    For each it holds a pipe, whose ends are set to send that group SIGKILL in place of SIGIO. When
    this process dies, the kernel closes one end, and that is an event on the other.
    """

    def __init__(self) -> None:
        self._pipes: dict[str, dict[int, tuple[int, int]]] = {}  # by attempt's key, then by group
        self._spare = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8  # pipes, of two ends

    def cover(self, key: str, groups: Iterable[int]) -> None:
        """From now on, only these groups of this attempt's. The first has priority."""
        wanted, pipes = list(dict.fromkeys(groups))[:MAX_GROUPS], self._pipes.pop(key, {})
        for group in pipes.keys() - wanted:
            ends, self._spare = pipes.pop(group), self._spare + 1
            for end in ends:
                fcntl.fcntl(end, fcntl.F_SETOWN, 0)
            for end in ends:
                os.close(end)
        for group in wanted:
            if group not in pipes and (self._spare > 0 or not pipes):
                with suppress(OSError):  # the group has ended
                    pipes[group], self._spare = os.pipe(), self._spare - 1
                    for end in pipes[group]:
                        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        if pipes:
            self._pipes[key] = pipes
