"""1,000 jobs in a burst run in policy order, and 10,000 waiting jobs hold no resources.

It needs `raykorn up --config ray-config.yaml`. An argument replaces the 10,000.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from raykorn.cluster import Client

JOBS = int(sys.argv[1]) if sys.argv[1:] else 10_000
ONE_AT_A_TIME = {"queue": "root.default", "cpu": 2}  # each takes the queue's whole maximum
COUNT_GROUPS = """import ray
print(sum(g["state"] != "REMOVED" for g in ray.util.placement_group_table().values()) - 1)"""


def footprint() -> str:
    """The placement groups of other jobs, as Ray counts them, and the processes of all jobs."""
    probe = client.submit([sys.executable, "-c", COUNT_GROUPS], queue="root.ml", ray=True)
    groups = b"".join(c.data for c in client.logs(probe, follow=True) if c.stream == "stdout")
    found = (process.info["environ"] or {} for process in psutil.process_iter(["environ"]))
    processes, plural = sum("BURST" in env for env in found), "s" * (int(groups) != 1)
    return f"{int(groups)} placement group{plural}, {processes} process"


def submit(priority: int, command: str = "true") -> str:
    return client.submit(command.split(), priority=priority, env={"BURST": "1"}, **ONE_AT_A_TIME)


with Client() as client, ThreadPoolExecutor(32) as threads:
    blocker, began = submit(9, "sleep 3600"), time.monotonic()
    ids = list(threads.map(submit, [n % 5 for n in range(1000)] + [-1] * (JOBS - 1000)))
    print(f"{len(ids):,} jobs submitted in {time.monotonic() - began:.0f}s")
    print(f"while they wait behind one job: {footprint()}")

    list(threads.map(client.cancel, ids[1000:]))
    client.cancel(blocker)
    jobs = sorted(map(client.wait, ids[:1000]), key=lambda job: job.started)
    by_policy = sorted(jobs, key=lambda job: (-job.priority, int(job.id.removeprefix("job-"))))
    succeeded = sum(job.state == "succeeded" for job in jobs)
    print(f"{succeeded:,} succeeded; by priority, then age: {jobs == by_policy}")
