"""How soon the scheduler works again after a kill, with a great many live tasks."""

import argparse
import os
import signal
import time

import psutil
from figures import spread
from scratch import Raykorn, scratch_cluster, simulated

TASKS_PER_JOB, KILLS = 1000, 3
SPARE = "{name: spare, resources: {cpu: 0, memory: 1Gi, probe: 1}}"


def kill(raykorn: Raykorn, actor: str) -> float:
    os.kill(raykorn.actor(actor)["pid"], signal.SIGKILL)
    return time.time()


def probe(raykorn: Raykorn) -> float:
    """Run a job that fits on the spare node, and return when it started."""
    client = raykorn.client()
    job = client.wait(client.submit(["true"], cpu=0, resources={"probe": 1}), 120)
    assert job.state == "succeeded"
    return job.started


def busy() -> None:
    """The core is killed, with 50,000 tasks running and 50,000 waiting."""
    with scratch_cluster(simulated(500, 100, SPARE)) as raykorn:
        raykorn.up()
        client = raykorn.client()
        for number in range(100):
            client.submit(["sleep", "99999"], count=TASKS_PER_JOB, queue=f"root.q{number % 10}")
        while sum(job.counts["running"] for job in client.jobs()) < 50 * TASKS_PER_JOB:
            time.sleep(1)
        seconds = []
        for _ in range(KILLS):
            probe(raykorn)
            killed = kill(raykorn, "core")
            seconds.append(probe(raykorn) - killed)
        print("granting again after", spread(seconds, "s"))
        time.sleep(40)  # until all that waits has had its chance to preempt
        core = psutil.Process(raykorn.actor("core")["pid"])
        print(f"the core's actor then uses {core.cpu_percent(20):.1f}% of a core")
        raykorn("audit")
        raykorn("down", "--keep-tasks")


def million() -> None:
    """The shim is killed, and then the core, with as many live tasks as are allowed."""
    with scratch_cluster(simulated(10, 100, SPARE)) as raykorn:
        raykorn.up()
        client = raykorn.client()
        jobs = [client.submit(["sleep", "99999"], count=TASKS_PER_JOB) for _ in range(1000)]
        for actor in ("shim", "core"):
            job, killed = jobs.pop(), kill(raykorn, actor)
            assert client.cancel(job)
            assert client.wait(job).state == "cancelled"
            cancelled = time.time() - killed
            while raykorn.actor(actor)["state"] != "running":
                time.sleep(0.5)
            granting = probe(raykorn) - killed
            print(
                f"{actor} killed: a cancel took {cancelled:.1f} s, and a new job {granting:.1f} s"
            )
        actors = raykorn("status")["actors"]
        print("restarts:", ", ".join(f"{actor['name']} {actor['restarts']}" for actor in actors))
        sizes = {a["name"]: psutil.Process(a["pid"]).memory_info().rss >> 20 for a in actors}
        print("memory:", ", ".join(f"{name} {size:,} MiB" for name, size in sizes.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["busy", "million"])
    only = parser.parse_args().only
    for workload in (busy, million):
        if only in (None, workload.__name__):
            print(workload.__doc__)
            workload()


if __name__ == "__main__":
    main()
