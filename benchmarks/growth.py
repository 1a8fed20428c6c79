"""How the core's cost grows with a backlog of jobs that differ, under the recommended policies.

The core's whole state machine runs on a virtual clock, with its history, spans and checkpoints.
Four nodes of 16 CPUs are full, and so many jobs of one task wait. Two things are measured:

steady  Each second one task succeeds, its job is removed, and a new job arrives. So for every grant
        a run time is learned and there is a review. All of that is divided by the number of grants.
burst   32 nodes of 8 CPUs join. All that follows counts, and is divided likewise.

The longest turn also covers the arrival of the backlog, in turns of 250 jobs. With a wide job, that
needs a whole node of 16 CPUs and is first in line, and one task on each such node never ends.
"""

import argparse
import gc
import time
from collections import deque
from collections.abc import Callable, Collection
from itertools import count
from math import inf
from pathlib import Path
from random import Random
from statistics import median
from typing import NamedTuple

from raykorn.actors.core.machine import Core
from raykorn.actors.core.queries.invariants import violations
from raykorn.actors.runtime.gc_tuning import tune_garbage_collector
from raykorn.protocol import messages as m
from raykorn.protocol.queues.load import load_queues

RECOMMENDED = Path(__file__).parent.parent / "examples/recommended.yaml"
MIB = 2**20
JOBS_PER_TURN = 250
DIFFERENCES = ("limit", "memory", "priority", "user", "queue")
WORKLOADS: dict[str, tuple[str, ...]] = {
    "like": (),
    **{name: (name,) for name in DIFFERENCES},
    "all": DIFFERENCES,
}
# These have no target, and run only when named. With `size`, jobs need 1 to 8 CPUs and up to
# 32 GiB, so most grants are backfilled. With `quota`, their queue's maximum holds them back.
HARDER: dict[str, tuple[str, ...]] = {
    "size": ("size", "limit"),
    "size+users": ("size", "limit", "priority", "100 users"),
    "quota": ("quota", "limit", "memory", "priority", "user"),
}


class Cluster:
    """`meter` returns a running total, of CPU seconds or of operations."""

    def __init__(
        self, differences: Collection[str], wide: bool, meter: Callable[[], float]
    ) -> None:
        self.differences, self.meter = differences, meter
        self.random, self.serial, self.now = Random(0), count(), 1e6
        self.running: deque[str] = deque()
        self.evicted: list[str] = []
        self.grants, self.spent, self.longest_turn = 0, 0.0, 0.0

        text = RECOMMENDED.read_text()
        if "quota" in differences:
            text += "            resources: {max: {vcore: 60}}\n"
        self.core = Core(epoch=1)
        self.core.links[m.SHIM].send = self.receive
        config = load_queues(text, "recommended").partition("default")
        self.send([m.SnapshotBegin(config), *self.nodes(4, cpus=16), m.SnapshotEnd()])
        for number in range(60 if "quota" in differences else 64):
            self.send(self.job(max_runtime=36000 + 60 * number))
        if wide:
            for _ in range(4):  # the first four tasks are on four different nodes
                self.running.popleft()
            self.send(self.job(cpus=16, max_runtime=3600))

    def nodes(self, number: int, cpus: int) -> list[m.Message]:
        capacity = {"vcore": 1000 * cpus, "memory": 4096 * MIB * cpus}
        return [m.SetNode(f"node-{next(self.serial)}", capacity, {}) for _ in range(number)]

    def job(
        self, cpus=1, memory=128 * MIB, user="u", queue="root.default", **fields
    ) -> list[m.Message]:
        id = f"job-{next(self.serial)}"
        ask = m.Ask(f"{id}.0/1", id, {"vcore": 1000 * cpus, "memory": memory}, **fields)
        return [m.AddApp(id, user, [], queue, keep=True), ask]

    def waiting_job(self) -> list[m.Message]:
        def draw() -> int:
            return self.random.randrange(1_000_000)

        choices = {
            "limit": {"max_runtime": 40_000 + draw() / 10},
            "memory": {"memory": 128 * MIB + 1024 * draw()},
            "priority": {"priority": -draw()},
            "user": {"user": f"u{draw()}"},
            "100 users": {"user": f"u{draw() % 100}"},
            "queue": {"queue": f"root.q{draw()}"},
            "size": {"cpus": 1 + draw() % 8, "memory": 128 * MIB + 32 * 1024 * draw()},
        }
        fields = {"max_runtime": inf}
        for difference in self.differences:
            fields |= choices.get(difference, {})
        return self.job(**fields)

    def receive(self, message: m.Message, *_: object) -> None:
        if isinstance(message, m.Granted):
            self.running.append(message.key)
            self.grants += 1
        elif isinstance(message, m.Evict):
            self.evicted.append(message.key)

    def send(self, messages: list[m.Message]) -> None:
        """One turn with these messages, and every turn that is then due."""
        while messages or ((due := self.core.next_timer()) is not None and due <= self.now):
            before = self.meter()
            for message in messages:
                self.core.on_message(message, self.now)
            self.core.advance(self.now)
            self.core.spans.clear()
            cost = self.meter() - before
            self.spent, self.longest_turn = self.spent + cost, max(self.longest_turn, cost)
            messages, self.evicted = list(map(m.Release, self.evicted)), []

    def submit(self, jobs: int) -> None:
        for _ in range(jobs // JOBS_PER_TURN):
            self.send([message for _ in range(JOBS_PER_TURN) for message in self.waiting_job()])
        self.now += 31  # all of them may now preempt
        self.send([])

    def steady(self, seconds: int) -> float:
        self.grants, self.spent = 0, 0.0
        for _ in range(seconds):
            self.now += 1
            key = self.running.popleft()
            ended = m.Release(key, succeeded_after=self.random.uniform(30, 300))
            self.send([ended, m.RemoveApp(key.partition(".")[0]), *self.waiting_job()])
        assert self.grants > seconds / 2, f"only {self.grants} grants"
        return self.spent / self.grants

    def burst(self) -> float:
        self.grants, self.spent = 0, 0.0
        self.now += 1
        if "quota" in self.differences:
            keys = [self.running.popleft() for _ in range(len(self.running))]
            self.send(list(map(m.Release, keys)))
        else:
            self.send(self.nodes(32, cpus=8))
        assert self.grants >= 32, f"only {self.grants} grants"
        return self.spent / self.grants


class Costs(NamedTuple):
    steady: float  # for each grant
    burst: float
    longest_turn: float


def measure(
    differences: Collection[str],
    wide: bool,
    jobs: int,
    meter: Callable[[], float] = time.process_time,
    seconds: int = 400,
) -> Costs:
    cluster = Cluster(differences, wide, meter)
    cluster.submit(jobs)
    costs = Costs(cluster.steady(seconds), cluster.burst(), cluster.longest_turn)
    assert not violations(cluster.core.partition)
    return costs


def main() -> None:
    every = WORKLOADS | HARDER
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(every))
    parser.add_argument("--jobs", type=int, nargs=2, default=[2000, 20_000])
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(every):
        parser.error(f"no workload {min(unknown)}")
    tune_garbage_collector()  # as in every actor

    names = list(dict.fromkeys(["like", *options.workloads]))
    print("Microseconds of CPU for each grant with {:,} and {:,} jobs,".format(*options.jobs))
    print("then the growth between the two, and the larger of the two ratios to like jobs.")
    for wide in (False, True):
        runs: dict[tuple[str, int], list[Costs]] = {}
        for _ in range(options.runs):  # all take turns, so that a change of load falls on all
            for name in names:
                for jobs in options.jobs:
                    gc.collect()
                    runs.setdefault((name, jobs), []).append(measure(every[name], wide, jobs))
        print(f"{'with a wide job' if wide else 'no wide job':16}{'steady':^28}{'burst':^28} turn")
        for name in names:
            line = f"  {name:14}"
            for phase in ("steady", "burst"):
                (few, many), like = (
                    [median(getattr(one, phase) for one in runs[row, n]) for n in options.jobs]
                    for row in (name, "like")
                )
                ratio = max(few / like[0], many / like[1])
                line += f"{few * 1e6:7,.0f}{many * 1e6:7,.0f}{many / few:6.2f}x{ratio:6.2f}x"
            longest = max(one.longest_turn for n in options.jobs for one in runs[name, n])
            print(f"{line} {longest:.3f} s")


if __name__ == "__main__":
    main()
