"""The command line of `python -m raykorn.cluster.simulator`."""

import argparse
import os
from collections import Counter
from multiprocessing import Pool

from rich.console import Console
from rich.progress import track

from raykorn.cluster.tools.simulator.run import simulate


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m raykorn.cluster.simulator",
        description="Run the four actors' state machines under seeded faults.",
    )
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one, and print its events")
    parser.add_argument(
        "--processes", type=int, default=os.cpu_count(), help="how many seeds to run at once"
    )
    options = parser.parse_args()
    if options.replay is not None:
        print(f"passed after {simulate(options.replay, print).events:,} events")
        return 0

    faults: Counter[str] = Counter()
    events = failures = 0
    with Pool(options.processes) as pool:
        results = pool.imap(
            simulate, range(options.first, options.first + options.seeds), chunksize=10
        )
        for result in track(
            results, "Seeds", options.seeds, console=Console(stderr=True), transient=True
        ):
            events += result.events
            faults += result.faults
            if result.failure:
                failures += 1
                print(f"seed {result.seed} failed {result.failure}")
                print(f"  replay it: {parser.prog} --replay {result.seed}")
    print(f"{options.seeds:,} seeds, {events:,} events, {failures} failed")
    print(", ".join(f"{times:,} {kind}" for kind, times in faults.most_common()))
    return 1 if failures else 0
