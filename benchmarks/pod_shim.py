"""The CPU time of the Kubernetes shim's and placeholder manager's turns, with no API server.

Usage: pod_shim.py [PODS [WORKLOAD...]]. The turns include their commits, to a journal in memory.
The core is real, and is not timed.
"""

import gc
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from tests.actors.shim.pod_rig import PodRig
from tests.actors.shim.pod_workloads import BURSTS, PER_EVENT

PODS = 100_000


def measure(workload, pods: int) -> None:
    turns = []

    @contextmanager
    def timed():
        began = time.process_time()
        yield
        turns.append(time.process_time() - began)

    rig = PodRig()
    with closing(rig.journal):
        run = workload(rig, pods)
        rig.meter = timed
        run()
    title = workload.__name__.replace("_", " ")
    print(f"{title:36} {sum(turns):7.3f} s in all, longest turn {max(turns):.3f} s", flush=True)


def main() -> None:
    pods, chosen = int(sys.argv[1]) if sys.argv[1:] else PODS, sys.argv[2:]
    gc.disable()  # a collection here would also scan the core's records and the test's
    print(f"{pods:,} pods")
    for workload in PER_EVENT + BURSTS:
        if not chosen or workload.__name__ in chosen:
            measure(workload, pods)
            gc.collect()


if __name__ == "__main__":
    main()
