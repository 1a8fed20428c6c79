"""How long `up`, `down` and the client commands take, with one node."""

import statistics
import time
from collections import defaultdict

from scratch import scratch_cluster

CLIENT = ["status", "submit true", "jobs", "job 1", "queues", "nodes", "run true"]


def main() -> None:
    seconds = defaultdict(list)
    with scratch_cluster("") as raykorn:
        for command in ["up --config ray-config.yaml", *CLIENT * 3, "down"] * 5:
            start = time.perf_counter()
            raykorn(*command.split())
            seconds[command.split()[0]].append(time.perf_counter() - start)
    for name, times in seconds.items():
        print(f"{name:8} {statistics.median(times):6.2f} s ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main()
