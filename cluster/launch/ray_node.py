"""Starts one node of a local Ray cluster, and exits. Its daemons keep running.

The options come as one line of JSON on standard input, so that importing Ray can overlap the
head's start. A head writes its address to standard output as soon as others can join.
"""

import json
import os
import shutil
import sys

from raykorn.cluster.node.private import available_memory, start_node


def object_store_share(nodes: int) -> int:
    """Each node's part of Ray's default object store. Memory is used only as objects fill it."""
    whole = min(0.3 * available_memory(), 0.8 * shutil.disk_usage("/dev/shm").free)
    return max(int(whole / nodes), 100 * 2**20)


if __name__ == "__main__":
    address_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the daemons must not inherit the pipe
    options = json.loads(sys.stdin.readline())
    options["object_store_memory"] = object_store_share(options.pop("nodes_on_machine"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    start_node(options, lambda address: print(address, file=address_pipe, flush=True))
    os._exit(0)  # a normal exit would wait for Ray's threads
