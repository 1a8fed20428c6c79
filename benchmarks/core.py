"""The core alone, in one process. docs/performance.md describes the workloads."""

import argparse
import resource
import statistics
import subprocess
import sys
import time

import yaml

from raykorn.actors.core.invariants import violations
from raykorn.actors.core.partition import Partition
from raykorn.protocol import messages as m
from raykorn.protocol.queues.load import load_queues

GIB = 2**30
SHAPES = [(0.5, 1), (1, 1), (1, 4), (2, 2), (2, 8), (3, 6), (4, 4), (4, 16)]


def amounts(vcore: float, gib: int) -> dict[str, int]:
    return {"vcore": int(vcore * 1000), "memory": gib * GIB}


def tree(parent: tuple[int, int], leaf: tuple[int, int]) -> list[dict]:
    def bounds(*vcores: int) -> dict:
        both = [{"vcore": vcore, "memory": f"{4 * vcore}Gi"} for vcore in vcores]
        return dict(zip(("guaranteed", "max"), both, strict=True))

    leaves = [{"name": f"l{n}", "resources": bounds(*leaf)} for n in range(10)]
    return [{"name": f"p{n}", "resources": bounds(*parent), "queues": leaves} for n in range(10)]


def tenant(app: int) -> str:
    return f"root.p{app % 100 // 10}.l{app % 10}"


class Run:
    def __init__(self, queues: list[dict], nodes: int, apps: list[str]) -> None:
        root = {"name": "root", "submitacl": "*", "queues": queues}
        text = yaml.safe_dump({"partitions": [{"name": "default", "queues": [root]}]})
        self.core = Partition(load_queues(text, "benchmark").partition("default"))
        self.granted = 0
        self.send([m.SetNode(f"node-{n:05}", amounts(32, 128)) for n in range(nodes)])
        for number, queue in enumerate(apps):
            self.send([m.AddApp(f"app-{number:04}", f"user{number % 100}", ["staff"], queue)])
        self.send([m.End()])

    def send(self, request: list[m.Message]) -> None:
        """One request, and the passes that follow from it."""
        now = time.time()
        for message in request:
            self.core.handle(message, now)
        while (when := self.core.deadline()) is not None and when <= (now := time.time()):
            self.granted += sum(isinstance(out, m.Granted) for out in self.core.schedule(now))

    def rate(self, requests: list[list[m.Message]], expected: int) -> float:
        self.granted, start = 0, time.perf_counter()
        for request in requests:
            self.send(request)
        seconds = time.perf_counter() - start
        assert self.granted == expected, f"{self.granted} allocations, expected {expected}"
        assert not violations(self.core)
        return expected / seconds


def asks(app: int, numbers: range, shape=lambda app, number: (1, 1)) -> list[m.Message]:
    return [
        m.Ask(
            f"app-{app:04}-{number}",
            f"app-{app:04}",
            amounts(*shape(app, number)),
            preemptible=False,
            may_preempt=False,
        )
        for number in numbers
    ]


def tenants() -> float:
    run = Run(tree((8000, 24000), (800, 3200)), 5000, [tenant(app) for app in range(1000)])
    requests = [asks(app, range(50), lambda i, j: SHAPES[(i + j) % 8]) for app in range(1000)]
    return run.rate(requests, 50_000)


def backlog() -> float:
    run = Run(tree((1600, 6400), (160, 1280)), 1000, [tenant(app) for app in range(1000)])
    for numbers in (range(32), range(32, 82)):
        for app in range(1000):
            run.send(asks(app, numbers))
    time.sleep(6)
    run.send([])
    rounds: list[list[m.Message]] = [
        [m.Release(f"app-{100 * (k % 10) + n:04}-{k // 10}") for n in range(100)]
        for k in range(100)
    ]
    return run.rate(rounds, 10_000)


def flat() -> float:
    run = Run([{"name": "q0"}, {"name": "q1"}], 5000, ["root.q0", "root.q1"])
    return run.rate([asks(app, range(25_000)) for app in range(2)], 50_000)


WORKLOADS = {"tenants": tenants, "backlog": backlog, "flat": flat}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--here", action="store_true", help="run once, in this process")
    options = parser.parse_args()
    for name in options.workloads:
        if name not in WORKLOADS:
            parser.error(f"no workload {name}")
        if options.here:
            print(WORKLOADS[name](), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
            continue
        command = [sys.executable, __file__, name, "--here"]
        runs = [subprocess.check_output(command).split() for _ in range(options.runs)]
        rates, peak = [float(rate) for rate, _ in runs], max(float(mib) for _, mib in runs)
        print(
            f"{name:8} {statistics.median(rates):7,.0f} allocations/s"
            f" ({min(rates):,.0f} to {max(rates):,.0f}), {peak:.0f} MiB"
        )


if __name__ == "__main__":
    main()
