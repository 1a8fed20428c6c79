"""Notices each process on this machine that joins the node's Ray cluster as a driver.

A driver creates a log file in the raylet's log folder before it can submit anything, and the
file's name ends with its pid. Watching that folder needs nothing in a task's environment, so no
wrapper or virtualenv hides a driver.
"""

from __future__ import annotations

import ctypes
import logging
import os
import re
import selectors
from collections.abc import Callable

IN_CREATE = 0x100
_DRIVER_LOG = re.compile(rb"-core-driver-[0-9a-f]+_([0-9]+)\.log\0")

log = logging.getLogger(__name__)


def watch(folder: str, selector: selectors.BaseSelector, on_driver: Callable[[int], None]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    events = libc.inotify_init1(os.O_CLOEXEC)
    if events < 0 or libc.inotify_add_watch(events, os.fsencode(folder), IN_CREATE) < 0:
        cause = os.strerror(ctypes.get_errno())
        log.warning("cannot watch %r, so unconfined Ray programs go unnoticed: %s", folder, cause)
        return

    def read() -> None:
        for pid in _DRIVER_LOG.findall(os.read(events, 2**16)):  # a read has only whole events
            on_driver(int(pid))

    selector.register(events, selectors.EVENT_READ, read)
