"""Real commands on one node that declares 16 CPUs, beside stock Ray."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from figures import compare
from scratch import scratch_cluster
from stock_ray import STAMP, stamped

COMMANDS = 3000


@contextmanager
def stock_ray(kind: str) -> Iterator[Callable[[], float]]:
    command = [sys.executable, Path(__file__).with_name("stock_ray.py"), kind]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ray:

        def measure() -> float:
            print(COMMANDS, file=ray.stdin, flush=True)
            return float(next(line for line in ray.stdout if line.startswith("= "))[2:])

        measure()  # so that its workers exist
        yield measure


def main() -> None:
    with scratch_cluster("ray: {nodes: [{name: a, resources: {cpu: 16}}]}") as raykorn:
        raykorn.up()
        client = raykorn.client()

        def rate() -> float:
            start, id = time.time(), client.submit(["true"], count=COMMANDS)
            job = client.wait(id)
            assert job.state == "succeeded"
            return COMMANDS / (job.finished - start)

        def latency() -> float:
            time.sleep(3)  # until the last task's placement group has gone
            stamp, start = raykorn.folder / str(time.time()), time.time()
            client.wait(client.submit(["sh", "-c", STAMP.format(stamp)]))
            return 1000 * (stamped(stamp) - start)

        rate()
        print(f"{COMMANDS:,} times `true`")
        with stock_ray("tasks") as theirs:
            compare("commands/s", 5, {"Raykorn": rate, "Ray tasks": theirs})
        print("From submission to the process's start")
        with stock_ray("jobs") as theirs:
            compare("ms", 11, {"Raykorn": latency, "Ray's Jobs API": theirs})


if __name__ == "__main__":
    main()
