"""Real commands on one node that declares 16 CPUs, beside stock Ray, xargs and HyperQueue."""

import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from figures import compare, spread
from scratch import Raykorn, scratch_cluster
from stock_ray import STAMP, stamped

COMMANDS = 3000
CONFIG = "ray: {nodes: [{name: a, resources: {cpu: 16, flood: 1}}]}"

# Writes 100 MB/s while the file that it makes exists, and then says how much it achieved.
FLOOD = """\
import os, sys, time
open(sys.argv[1], "w").close()
start, megabytes, line = time.time(), 0, b"x" * 99 + b"\\n"
while os.path.exists(sys.argv[1]):
    megabytes += sys.stdout.buffer.write(line * 10_000) / 1e6
    time.sleep(max(start + megabytes / 100 - time.time(), 0))
print(megabytes / (time.time() - start), file=open(sys.argv[1] + ".rate", "w"), flush=True)
"""


@contextmanager
def peer(script: str, *arguments: str) -> Iterator[Callable[[], float]]:
    """A process that answers each line with one measurement."""
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:

        def measure() -> float:
            print(COMMANDS, file=it.stdin, flush=True)
            return float(next(line for line in it.stdout if line.startswith("= "))[2:])

        measure()  # so that its workers exist
        yield measure


def xargs_rate() -> float:
    start = time.time()
    subprocess.run(["xargs", "-P16", "-n1", "true"], input=b"x\n" * COMMANDS, check=True)
    return COMMANDS / (time.time() - start)


def rate(raykorn: Raykorn) -> float:
    client = raykorn.client()
    start, id = time.time(), client.submit(["true"], count=COMMANDS)
    job = client.wait(id)
    assert job.state == "succeeded"
    return COMMANDS / (job.finished - start)


def latency(raykorn: Raykorn) -> float:
    client = raykorn.client()
    time.sleep(7)  # until the node's idle blocks have been given back
    stamp, start = raykorn.folder / str(time.time()), time.time()
    client.wait(client.submit(["sh", "-c", STAMP.format(stamp)]))
    return 1000 * (stamped(stamp) - start)


def disturbed_rate(raykorn: Raykorn, flood_rates: list[float]) -> float:
    """The rate while one task floods its log, and a client lists every job over and over."""
    client, flag, over = raykorn.client(), raykorn.folder / "flooding", threading.Event()

    def list_jobs() -> None:
        while not over.is_set():
            raykorn("jobs", "--all")

    flood = client.submit([sys.executable, "-c", FLOOD, str(flag)], cpu=0, resources={"flood": 1})
    while not flag.exists():
        assert client.job(flood).finished is None
        time.sleep(0.05)
    with ThreadPoolExecutor() as threads:
        listing = threads.submit(list_jobs)
        try:
            measured = rate(raykorn)
        finally:
            over.set()
            flag.unlink()
        listing.result()
    assert client.wait(flood).state == "succeeded"
    flood_rates.append(float(flag.with_suffix(".rate").read_text()))
    return measured


def main() -> None:
    with scratch_cluster(CONFIG) as raykorn:
        raykorn.up()
        ours, flood_rates = partial(rate, raykorn), []
        ours()
        print(f"{COMMANDS:,} times `true`")
        with peer("stock_ray.py", "tasks") as ray, peer("stock_hyperqueue.py") as hyperqueue:
            peers = {"Ray tasks": ray, "xargs -P16": xargs_rate, "HyperQueue": hyperqueue}
            compare("commands/s", 5, {"Raykorn": ours, **peers})
        print("The same, while a task writes 100 MB/s and `jobs --all --json` runs in a loop")
        disturbed = partial(disturbed_rate, raykorn, flood_rates)
        compare("commands/s", 3, {"disturbed": disturbed, "undisturbed": ours})
        print(f"  {'the task wrote':16} {spread(flood_rates, 'MB/s')}")
        restarts = sum(actor["restarts"] for actor in raykorn("status")["actors"])
        print(f"  {'actor restarts':16} {restarts}")
        print("From submission to the process's start")
        with peer("stock_ray.py", "jobs") as theirs:
            compare("ms", 11, {"Raykorn": partial(latency, raykorn), "Ray's Jobs API": theirs})


if __name__ == "__main__":
    main()
