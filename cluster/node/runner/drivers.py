"""Notices a task that joins the node's Ray cluster with no grant, and warns of it or refuses it.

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
from contextlib import suppress

from .procfs import environment, kill, real_uid
from .sessions import SESSION
from .tasks import Tasks

IN_CREATE = 0x100
_DRIVER_LOG = re.compile(rb"([a-z]+-core-driver-[0-9a-f]+_([0-9]+)\.log)\0")

_JOINED = "joined the Ray cluster without --ray"
_WARNING = (
    f"{_JOINED}, so its Ray tasks and actors are not confined to its grant or counted"
    " toward its queue; submit it with --ray"
)
_REFUSAL = f"{_JOINED}, which this cluster refuses; submit it with --ray"

log = logging.getLogger(__name__)


def watch(folder: str, selector: selectors.BaseSelector, tasks: Tasks) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    events = libc.inotify_init1(os.O_CLOEXEC)
    if events < 0 or libc.inotify_add_watch(events, os.fsencode(folder), IN_CREATE) < 0:
        cause = os.strerror(ctypes.get_errno())
        log.warning("cannot watch %r, so unconfined Ray programs go unnoticed: %s", folder, cause)
        return

    def read() -> None:
        for name, pid in _DRIVER_LOG.findall(os.read(events, 2**16)):  # it has only whole events
            with suppress(FileNotFoundError):  # anyone may write there, and name another's process
                if os.lstat(f"{folder}/{name.decode()}").st_uid == real_uid(int(pid)):
                    _on_driver(int(pid), tasks)

    selector.register(events, selectors.EVENT_READ, read)


def _on_driver(pid: int, tasks: Tasks) -> None:
    if (task := tasks.owner_of(pid)) is None or "grant" in task.start:
        return
    refuses = task.start.get("refuses_unconfined")
    if (name := environment(pid).get(SESSION)) is None:
        if refuses:
            tasks.fail(task, f"it {_REFUSAL}")
        else:
            tasks.warn(task, f"it {_WARNING}")
        return
    # A command that someone runs beside the task must not cost the task its life.
    if refuses:
        kill([pid])
    else:
        tasks.warn(task, f"a command of `exec` {_WARNING}")
    if (session := tasks.sessions.by_name.get(name)) and session.code is None:
        line = f"error: it {_REFUSAL}" if refuses else f"warning: it {_WARNING}"
        session.add_output("stderr", f"raykorn: {line}\r\n".encode())
