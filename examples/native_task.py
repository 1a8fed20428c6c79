"""Native Ray tasks and Raykorn's compete for one node, and together never hold more than it has."""

import subprocess
from itertools import accumulate

from plain_ray import PlainRay

WORK = "echo $(date +%s.%N) +1 $0 >>$1; sleep 0.5; echo $(date +%s.%N) -1 $0 >>$1"
# Our first task holds its CPU until all twelve native tasks have logged their start and their end.
HOLD = WORK.replace("sleep 0.5", "until [ $(grep -c native $1) = 24 ]; do sleep 0.1; done")
NATIVE = """import ray, subprocess, sys
_, script, log, address = sys.argv
work = ray.remote(lambda: subprocess.run(["sh", "-c", script, "native", log]))
ray.init(address, logging_level="error")
ray.get([work.remote() for _ in range(12)])"""

with PlainRay() as ray:
    ray.add("head", cpus=3)
    ray.raykorn("up", "--config", "ray-config.yaml")
    log = ray.folder / "log"
    try:
        first = ray.raykorn("submit", "--", "sh", "-c", HOLD, "ours", log)
        with subprocess.Popen([ray.python, "-c", NATIVE, WORK, log, ray.address], env=ray.env):
            while "native" not in (log.read_text() if log.exists() else ""):
                ray.raykorn("status")
            rest = ray.raykorn("submit", "--count", 6, "--", "sh", "-c", WORK, "ours", log)
            ray.raykorn("wait", first, rest)
    finally:
        ray.raykorn("down")
    steps = sorted(line.split() for line in log.read_text().splitlines())
    starts = [who for _, step, who in steps if step == "+1"]
    peak = max(accumulate(int(step) for _, step, _ in steps))
    print(f"{starts.count('native')} native, {starts.count('ours')} ours, {peak} of 3 CPUs at most")
