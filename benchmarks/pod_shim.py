"""The CPU time of the Kubernetes shim's and placeholder manager's turns, with no API server.

The turns include their commits, to a journal in memory. The core is real, and is not timed.
"""

import argparse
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
    workloads = {workload.__name__: workload for workload in PER_EVENT + BURSTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pods", nargs="?", type=int, default=PODS)
    parser.add_argument("workloads", nargs="*", default=list(workloads), help=", ".join(workloads))
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(workloads):
        parser.error(f"no workload {min(unknown)}")
    gc.disable()  # a collection here would also scan the core's records and the test's
    print(f"{options.pods:,} pods")
    for name in options.workloads:
        measure(workloads[name], options.pods)
        gc.collect()


if __name__ == "__main__":
    main()
