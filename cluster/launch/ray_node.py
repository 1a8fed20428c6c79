"""Starts one node of a local Ray cluster, and exits. Its daemons keep running.

The options come as one line of JSON on standard input, so that importing Ray can overlap the
head's start. A head writes its address to standard output as soon as others can join.
"""

import json
import os
import sys

from raykorn.cluster.node.private import start_node

if __name__ == "__main__":
    address_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the daemons must not inherit the pipe
    options = json.loads(sys.stdin.readline())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    start_node(options, lambda address: print(address, file=address_pipe, flush=True))
    os._exit(0)  # a normal exit would wait for Ray's threads
