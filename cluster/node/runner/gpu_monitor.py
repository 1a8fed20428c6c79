"""Gets the GPUs' utilisation from `nvml_reader.py`, which runs while tasks have GPUs.

NVML opens descriptors that tasks would inherit, and a broken GPU can make it hang or crash. So it
is loaded only in that process, which the runner never waits for.
"""

from __future__ import annotations

import json
import logging
import math
import os
import selectors
import socket
import sys
import time
from contextlib import suppress
from typing import NamedTuple

from .folder import SHIPPED_CODE
from .procfs import OWNER

LINGER = 30.0  # how long the reader stays after the last such task; it would block a GPU's reset
RESTART_DELAY = 60.0  # after the reader has exited by itself

log = logging.getLogger(__name__)


class Reading(NamedTuple):
    gpu_index: int  # NVML's, which follows the PCI bus and ignores CUDA_VISIBLE_DEVICES
    uuid: str
    model: str
    percent: int


class GpuMonitor:
    def __init__(self, selector: selectors.BaseSelector, owner: str) -> None:
        self._selector = selector
        self._owner = owner  # the reader's RAYKORN_OWNER
        self.pid = 0  # the reader's, or 0 if there is none
        self.models: set[str] = set()  # of the GPUs that have given a reading
        self._socket: socket.socket | None = None  # open until the reader has really gone
        self._received = b""  # what has come from it since the last `take_readings`
        self._has_failed = False  # so only the first of a run of failures is logged
        # These are monotonic times.
        self._stop_at = math.inf  # infinite once the reader has been told to exit
        self._next_start_at = 0.0

    def take_readings(self, now: float, are_wanted: bool) -> list[Reading]:
        """Those since the last call. It starts and stops the reader."""
        if are_wanted and not self._socket and self._next_start_at <= now:
            self._start(now)
        elif are_wanted and self._stop_at < math.inf:
            self._stop_at = now + LINGER
        elif self._socket and self._stop_at <= now:
            self._stop_at = math.inf
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
        *lines, self._received = self._received.split(b"\n")
        readings = [Reading(*json.loads(line)) for line in lines]
        self.models.update(reading.model for reading in readings)
        return readings

    def _start(self, now: float) -> None:
        command = [sys.executable, "-S", str(SHIPPED_CODE / "nvml" / "reader.py")]
        quiet = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)] if self._has_failed else []
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                files = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), *quiet]
                env = os.environ | {OWNER: self._owner}
                self.pid = os.posix_spawn(sys.executable, command, env, file_actions=files)
        except OSError as error:
            if not self._has_failed:
                log.warning("GPU utilisation is not measured: %s", error)
            self._note_failure()
            return
        self._socket, self._stop_at = ours, now + LINGER
        self._selector.register(ours, selectors.EVENT_READ, lambda: self._receive(ours))

    def _receive(self, reader: socket.socket) -> None:
        if data := reader.recv(2**16):
            self._received += data
            self._has_failed = False
            return
        if self._stop_at < math.inf:
            self._note_failure()
        self._selector.unregister(reader)
        reader.close()
        self.pid, self._socket, self._received, self._stop_at = 0, None, b"", math.inf

    def _note_failure(self) -> None:
        self._has_failed, self._next_start_at = True, time.monotonic() + RESTART_DELAY
