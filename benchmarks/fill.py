"""How soon 1,000 simulated nodes of 64 CPUs are full, when groups are made at Ray's rate."""

import time

from figures import spread
from scratch import scratch_cluster, simulated

NODES, CPUS, RUNS = 1000, 64, 3


def seconds_to_fill(jobs: int) -> float:
    """From the first submission until the journal has every task as running."""
    with scratch_cluster(simulated(NODES, CPUS)) as raykorn:
        raykorn.up()
        client, start = raykorn.client(), time.time()
        for number in range(jobs):
            count, queue = NODES * CPUS // jobs, f"root.team{number % 3}"
            client.submit(["sleep", "99999"], count=count, queue=queue)
        while sum(job.counts["running"] for job in client.jobs()) < NODES * CPUS:
            time.sleep(0.5)
        seconds = time.time() - start
        raykorn("audit")
        raykorn("down", "--keep-tasks")
    return seconds


def main() -> None:
    for jobs in (64, 1):
        seconds = [seconds_to_fill(jobs) for _ in range(RUNS)]
        print(f"{jobs:2} x {NODES * CPUS // jobs:6,} tasks: full after", spread(seconds, "s"))


if __name__ == "__main__":
    main()
