"""The core alone, with its event history. docs/performance.md describes the workloads."""

import argparse
import io
import json
import os
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median

import yaml
from figures import spread

from raykorn.actors.core.history.recorded_partition import RecordedPartition
from raykorn.actors.core.history.recorder import History
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.queries.invariants import violations
from raykorn.actors.runtime.gc_tuning import tune_garbage_collector
from raykorn.protocol import messages as m
from raykorn.protocol.queues.load import load_queues

GIB = 2**30
SHAPES = [(0.5, 1), (1, 1), (1, 4), (2, 2), (2, 8), (3, 6), (4, 4), (4, 16)]
ZONES = 8
RELEASE = "3d630ef"
BESIDE_RELEASE = ("tenants", "backlog", "varied")  # these take turns with the release's own
Figures = dict[str, float]


def amounts(vcore: float, gib: float) -> dict[str, int]:
    return {"vcore": int(vcore * 1000), "memory": int(gib * GIB)}


def tree(parent: tuple[int, int], leaf: tuple[int, int], scale: int = 1) -> list[dict]:
    """Ten parents of ten leaves. Each pair is a guarantee and a maximum, in CPUs."""

    def bounds(*vcores: int) -> dict:
        both = [{"vcore": scale * n, "memory": f"{4 * scale * n}Gi"} for n in vcores]
        return dict(zip(("guaranteed", "max"), both, strict=True))

    leaves = [{"name": f"l{n}", "resources": bounds(*leaf)} for n in range(10)]
    return [{"name": f"p{n}", "resources": bounds(*parent), "queues": leaves} for n in range(10)]


def tenant(app: int) -> str:
    return f"root.p{app % 100 // 10}.l{app % 10}"


def ask(app: int, name: object, size: tuple[float, float] = (1, 1), **fields) -> m.Ask:
    fields = {"preemptible": False, "may_preempt": False} | fields
    return m.Ask(f"app-{app:04}-{name}", f"app-{app:04}", amounts(*size), **fields)


class Run:
    """A partition with so many nodes, and one application in each queue that `apps` names."""

    def __init__(self, queues: list[dict], nodes: int, apps: Iterable[str], gang=None, **root):
        root |= {"name": "root", "submitacl": "*", "queues": queues}
        text = yaml.safe_dump({"partitions": [{"name": "default", "queues": [root]}]})
        self.recorded = RecordedPartition(
            Partition(load_queues(text, "benchmark").partition("default")), History()
        )
        self.granted = 0
        self.send(
            m.SetNode(f"node-{n:05}", amounts(32, 128), {"zone": str(n % ZONES)})
            for n in range(nodes)
        )
        for n, queue in enumerate(apps):
            self.send(
                [m.AddApp(f"app-{n:04}", f"user{n % 100}", ["staff"], queue, task_groups=gang)]
            )
        self.send([m.SnapshotEnd()])

    def send(self, request: Iterable[m.Message]) -> None:
        """One request, and the passes that follow. Each eviction is confirmed in its own."""
        recorded, now = self.recorded, time.time()
        for message in request:
            recorded.handle(message, now)
        while (when := recorded.partition.deadline()) is not None and when <= (now := time.time()):
            for decision in recorded.schedule(now, may_grant=True):
                if isinstance(decision, m.Granted):
                    self.granted += 1
                elif isinstance(decision, m.Evict):
                    self.send([m.Release(decision.key)])

    def idle(self, seconds: float) -> float:
        """Wake it only when it asks, as its actor does. Returns the percentage of a core used."""
        until, before = time.time() + seconds, time.process_time()
        while (now := time.time()) < until:
            time.sleep(max(min(self.recorded.partition.deadline() or until, until) - now, 0))
            self.send([])
        return 100 * (time.process_time() - before) / seconds

    def rate(self, requests: list[list[m.Message]], expected: int) -> float:
        self.granted, start = 0, time.perf_counter()
        for request in requests:
            self.send(request)
        seconds = time.perf_counter() - start
        assert self.granted == expected, f"{self.granted} allocations, expected {expected}"
        assert not violations(self.recorded.partition)
        return expected / seconds


def tenants(scale: int = 1) -> Figures:
    apps = range(1000 * scale)
    run = Run(tree((8000, 24000), (800, 3200), scale), 5000 * scale, map(tenant, apps))
    requests = [[ask(i, j, SHAPES[(i + j) % 8]) for j in range(50)] for i in apps]
    return {"allocations/s": run.rate(requests, 50 * len(apps))}


def varied() -> Figures:
    """As tenants. Each application has 50 of 1,000 shapes: 125 sizes, each in 8 zones."""

    def one(app: int, number: int) -> m.Ask:
        size, zone = divmod((7 * app + 13 * number) % 1000, ZONES)
        wants = {"selector": {"zone": str(zone)}, "preemptible": True, "may_preempt": True}
        return ask(app, number, (0.5 + size % 25 / 8, 1 + size // 25 * 2), **wants)

    limit = {"limit": "each", "users": ["*"], "maxresources": {"vcore": 1500}}
    run = Run(tree((8000, 24000), (800, 3200)), 5000, map(tenant, range(1000)), limits=[limit])
    return {
        "allocations/s": run.rate([[one(i, j) for j in range(50)] for i in range(1000)], 50_000)
    }


def backlog() -> Figures:
    run = Run(tree((1600, 6400), (160, 1280)), 1000, map(tenant, range(1000)))
    for numbers in (range(32), range(32, 82)):
        for app in range(1000):
            run.send(ask(app, number) for number in numbers)
    run.idle(3)
    idle = run.idle(3)
    rounds: list[list[m.Message]] = [
        [m.Release(f"app-{100 * (k % 10) + n:04}-{k // 10}") for n in range(100)]
        for k in range(100)
    ]
    return {"allocations/s": run.rate(rounds, 10_000), "% of a core while blocked": idle}


def flat(apps: int = 2) -> Figures:
    run = Run([{"name": "q0"}, {"name": "q1"}], 5000, (f"root.q{i % 2}" for i in range(apps)))
    requests = [[ask(i, j) for j in range(50_000 // apps)] for i in range(apps)]
    return {"allocations/s": run.rate(requests, 50_000)}


def gangs() -> Figures:
    leaves, terms = [{"name": f"q{n}"} for n in range(10)], m.TaskGroups(amounts(20, 20), hard=True)
    run = Run(leaves, 2000, (f"root.q{i % 10}" for i in range(500)), terms)
    placeholders, members = (
        [
            [ask(i, f"{p}{j}", task_group="all", placeholder=p) for j in range(20)]
            for i in range(500)
        ]
        for p in (True, False)
    )
    return {
        "placeholders/s": run.rate(placeholders, 10_000),
        "replacements/s": run.rate(members, 10_000),
    }


WORKLOADS: dict[str, Callable[[], Figures]] = {
    "tenants": tenants,
    "backlog": backlog,
    "flat": flat,
    "flat100apps": lambda: flat(100),
    "gangs": gangs,
    "varied": varied,
    "tenants10": lambda: tenants(10),
}


def unpack_release(folder: Path) -> bool:
    """Its packages go under `raykorn`, where they are found before those that are installed."""
    command = ["git", "-C", str(Path(__file__).parent.parent), "archive", RELEASE]
    archive = subprocess.run(command, capture_output=True, check=False)
    if archive.returncode:
        print(f"not compared with the release: this clone does not have commit {RELEASE}")
        return False
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "raykorn")
    return True


def run_once(script: Path, workload: str, **environment: str) -> Figures:
    command = [sys.executable, script, workload, "--here"]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def report(name: str, runs: list[Figures]) -> None:
    print(f"{name:12}", "; ".join(spread([run[unit] for run in runs], unit) for unit in runs[0]))


def measure(workload: str, runs: int, release: Path | None) -> None:
    ours, theirs = [], []
    for _ in range(runs):
        ours.append(run_once(Path(__file__), workload))
        if release:
            script = release / "raykorn/benchmarks/core.py"
            theirs.append(run_once(script, workload, PYTHONPATH=str(release)))
    report(workload, ours)
    if theirs:
        report(f"  {RELEASE}", theirs)
        new, old = (median(run["allocations/s"] for run in side) for side in (ours, theirs))
        print(f"{'  ratio':12} {new / old:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--here", action="store_true", help="run once, in this process")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload {min(unknown)}")
    if options.here:
        tune_garbage_collector()  # as in every actor
        for name in options.workloads:
            figures = WORKLOADS[name]()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(json.dumps(figures | {"MiB": peak}))
        return
    with tempfile.TemporaryDirectory() as folder:
        has_release = unpack_release(Path(folder))
        for name in options.workloads:
            is_compared = has_release and name in BESIDE_RELEASE
            measure(name, options.runs, Path(folder) if is_compared else None)


if __name__ == "__main__":
    main()
