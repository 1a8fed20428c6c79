"""One long-lived job through the four actors, on the simulated backend. Memory must stay flat."""

import argparse
import sys
import time

import psutil
from scratch import scratch_cluster, simulated

# With the shim's window of 1,000 waiting tasks, at most 2,000 are live at once.
CONFIG = simulated(nodes=10, cpus=100)
GROWTH = 0.10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    tasks = parser.parse_args().tasks
    with scratch_cluster(CONFIG) as raykorn:
        actors = {a["name"]: psutil.Process(a["pid"]) for a in raykorn.up()["actors"]}

        def memory() -> dict[str, float]:
            return {name: process.memory_info().rss / 2**20 for name, process in actors.items()}

        start, early = time.monotonic(), None
        id = raykorn("submit", "--count", tasks, "true")["id"]
        while unfinished := raykorn("jobs"):
            done = unfinished[0]["counts"]["succeeded"]
            if early is None and done >= tasks // 5:
                early = memory()
            print(
                f"{done:,} tasks",
                {name: round(mib) for name, mib in memory().items()},
                file=sys.stderr,
            )
            time.sleep(5)
        seconds, late = time.monotonic() - start, memory()
        job = raykorn("job", f"{id}.0")
        raykorn("audit")
    if early is None or job["counts"]["succeeded"] != tasks:
        sys.exit(f"too few tasks to measure, or not all succeeded: {job['counts']}")
    print(f"{tasks:,} tasks in {seconds:.0f} s: {tasks / seconds:,.0f}/s")
    for name in actors:
        growth = late[name] / early[name] - 1
        print(f"{name:20} {early[name]:.1f} MiB at a fifth, then {late[name]:.1f} ({growth:+.1%})")
    return int(any(late[name] > early[name] * (1 + GROWTH) for name in actors))


if __name__ == "__main__":
    sys.exit(main())
