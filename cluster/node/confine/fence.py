"""Ties a program's worker to its node's runner, which ends it if the node is cut off.

The worker keeps a connection open whose closing makes the kernel kill it. So it needs no thread,
and cannot be too busy to obey. `runner/ray_workers.py` has the other end.
"""

import fcntl
import os
import signal
import socket
import struct
from contextlib import suppress

import ray

from .grant import settings

ANSWER_TIMEOUT = 30.0


def install_in_worker() -> None:
    if not (fence_after := settings().get("fence_after")):
        return
    node_id = ray.get_runtime_context().get_node_id()
    with suppress(OSError), socket.socket(socket.AF_UNIX) as runner:  # it may be being replaced
        runner.settimeout(ANSWER_TIMEOUT)
        runner.connect(f"\0{settings()['fence_socket']}{node_id}")
        _, uid, _ = struct.unpack(
            "3i", runner.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        runner.sendall(str(fence_after).encode())
        if uid == os.geteuid() and runner.recv(1):
            is_leader = os.getpgrp() == os.getpid()
            fcntl.fcntl(runner, fcntl.F_SETOWN, -os.getpid() if is_leader else os.getpid())
            fcntl.fcntl(runner, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(runner, fcntl.F_SETFL, os.O_ASYNC)
            runner.detach()
