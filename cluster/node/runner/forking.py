"""Starts a process under another user or in a cgroup, neither of which `posix_spawn` can do.

The child becomes its user before it looks at any path that the user has named, so it can enter and
run only what that user could.
"""

from __future__ import annotations

import errno
import json
import os
import select
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NoReturn

from .isolation import Isolation

# What each of a new process's descriptors is: a copy of one of ours, or a path to open.
Descriptors = Mapping[int, int | str]

CATCHABLE_SIGNALS = [*map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})]
# The runner does nothing else meanwhile, and the child's user could stop it on its way.
EXEC_TIMEOUT = 10


def is_terminal(source: int | str | None) -> bool:
    return isinstance(source, str) and source.startswith("/dev/pts/")


def open_mode(path: str) -> int:
    """The child opens a terminal itself, which makes that its controlling terminal."""
    return os.O_RDWR if is_terminal(path) else os.O_RDONLY


def fork(isolation: Isolation, descriptors: Descriptors, execute: Callable[[], object]) -> int:
    """Returns the pid once `execute` has replaced the child, or raises the OSError that it did."""
    failures, childs_end = os.pipe()
    blocked = signal.pthread_sigmask(signal.SIG_SETMASK, CATCHABLE_SIGNALS)
    try:
        if not (pid := os.fork()):
            _in_child(isolation, descriptors, execute, childs_end)
    except OSError:
        os.close(failures)
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        os.close(childs_end)
    with open(failures, "rb", buffering=0) as pipe:
        waiting = select.poll()
        waiting.register(pipe, select.POLLIN)
        if not waiting.poll(1000 * EXEC_TIMEOUT):
            os.kill(pid, signal.SIGKILL)
            raise OSError(errno.ETIMEDOUT, f"its program had not loaded after {EXEC_TIMEOUT}s")
        if failure := pipe.read(select.PIPE_BUF):
            raise OSError(*json.loads(failure))
    return pid


def _in_child(
    isolation: Isolation, descriptors: Descriptors, execute: Callable[[], object], failures: int
) -> NoReturn:
    try:
        os.setsid()
        if isolation.cgroup:
            isolation.cgroup.join()
        for descriptor, source in descriptors.items():
            opened = source if isinstance(source, int) else os.open(source, open_mode(source))
            os.dup2(opened, descriptor)
            # A task could otherwise not open /dev/stdout, or its own terminal.
            if isolation.account and (isinstance(source, int) or is_terminal(source)):
                os.fchown(descriptor, isolation.account.uid, -1)
        if isolation.account:
            isolation.account.become()
        signal.set_wakeup_fd(-1)
        for number in CATCHABLE_SIGNALS:
            with suppress(OSError):
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        execute()
    except OSError as error:
        os.write(failures, json.dumps([error.errno, (error.strerror or "")[:300]]).encode())
    finally:
        os._exit(126)
