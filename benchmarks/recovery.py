"""How soon a killed core grants again, with 50,000 tasks running and 50,000 waiting."""

import os
import signal
import time

import psutil
from figures import spread
from scratch import scratch_cluster, simulated

JOBS, TASKS_PER_JOB, KILLS = 100, 1000, 3
SPARE = "{name: spare, resources: {cpu: 0, memory: 1Gi, probe: 1}}"


def main() -> None:
    with scratch_cluster(simulated(500, 100, SPARE)) as raykorn:
        raykorn.up()
        client = raykorn.client()

        def core() -> psutil.Process:
            return psutil.Process(
                next(a["pid"] for a in raykorn("status")["actors"] if a["name"] == "core")
            )

        def probe() -> float:
            """Run a job that fits on the spare node, and return when it started."""
            job = client.wait(client.submit(["true"], cpu=0, resources={"probe": 1}), 120)
            assert job.state == "succeeded"
            return job.started

        for number in range(JOBS):
            client.submit(["sleep", "99999"], count=TASKS_PER_JOB, queue=f"root.q{number % 10}")
        while sum(job.counts["running"] for job in client.jobs()) < JOBS * TASKS_PER_JOB // 2:
            time.sleep(1)
        seconds = []
        for _ in range(KILLS):
            probe()
            os.kill(core().pid, signal.SIGKILL)
            killed = time.time()
            seconds.append(probe() - killed)
        print("granting again after", spread(seconds, "s"))
        time.sleep(40)  # until all that waits has had its chance to preempt
        print(f"the core's actor then uses {core().cpu_percent(20):.1f}% of a core")
        raykorn("audit")
        raykorn("down", "--keep-tasks")


if __name__ == "__main__":
    main()
