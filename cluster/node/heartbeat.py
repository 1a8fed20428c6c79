"""Keeps asking Ray's GCS whether this node is alive, and tells the runner each answer.

The runner cannot import Ray, and the agent goes with `down --keep-tasks`, so this has a process of
its own. It exits at the first failure, and the runner starts another. A new connection finds a
healed network at once, while TCP's retries on the old one would by then be a minute apart.
"""

import json
import signal
import socket
import sys
from contextlib import suppress

from . import private
from .runner.membership import Answer, clock, heartbeat_interval, heartbeat_timeout


def main(address: str, node_id: str, lease_key: str, fence_after: float) -> None:
    runner, timeout = socket.socket(fileno=0), heartbeat_timeout(fence_after)
    runner.settimeout(heartbeat_interval(fence_after))
    signal.setitimer(signal.ITIMER_REAL, 2 * timeout)  # Ray's own retries would take minutes
    gcs = private.connect_to_gcs(address)
    while True:
        signal.setitimer(signal.ITIMER_REAL, 3 * timeout)
        answer = Answer(clock(), *private.ask_about_node(gcs, node_id, lease_key, timeout))
        runner.sendall(json.dumps(answer).encode() + b"\n")
        with suppress(TimeoutError):
            runner.recv(1)  # this is the pause, which the runner's exit cuts short
            return


if __name__ == "__main__":
    try:
        main(sys.argv[1], sys.argv[2], sys.argv[3], float(sys.argv[4]))
    except Exception as error:
        sys.exit(f"no answer from Ray's head: {type(error).__name__}: {error}")
