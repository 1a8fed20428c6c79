"""The policies of `simulate` on a trace in the Standard Workload Format, with and without limits.

Each half is the first or the last half of the file's job lines, run alone from an empty machine
and with nothing learned. Removing the limits sets field 9 to -1, so no run time is cut short.
"""

import argparse
import time
from pathlib import Path

from raykorn.cluster.tools.whatif import swf
from raykorn.cluster.tools.whatif.configs import POLICIES, load_configs
from raykorn.cluster.tools.whatif.run import Simulation
from raykorn.cluster.tools.whatif.summary import summarize
from raykorn.cluster.tools.whatif.workload import Line, read_lines


def without_limit(line: Line) -> Line:
    fields = line.text.split()
    return line._replace(text=" ".join([*fields[:8], "-1", *fields[9:]]))


def measure(lines: list[Line], policy: str) -> str:
    workload = swf.read(iter(lines), "the trace", processors=0, use_queues=False)
    configs, _ = load_configs([], [policy])
    began = time.perf_counter()
    result = Simulation(workload, configs[policy]).run(lambda _: None)
    figures = summarize(policy, result, workload.nodes[0].capacity)
    return (
        f"{figures.jobs:,} jobs, mean bounded slowdown {figures.mean_bounded_slowdown:,.1f}, "
        f"longest wait {figures.max_wait:,.0f} s, in {time.perf_counter() - began:.0f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--policy", action="append", choices=POLICIES, help="by default, all")
    arguments = parser.parse_args()
    lines = list(read_lines(arguments.trace))
    header = [line for line in lines if line.text.startswith(";")]
    recorded = [line for line in lines if not line.text.startswith(";")]
    middle = len(recorded) // 2
    for limits, jobs in (("as recorded", recorded), ("no limits", [*map(without_limit, recorded)])):
        for policy in arguments.policy or POLICIES:
            parts = {"whole": jobs}
            if policy == "learned":
                parts |= {"first half": jobs[:middle], "second half": jobs[middle:]}
            for part, chosen in parts.items():
                print(f"{limits}, {policy}, {part}: {measure(header + chosen, policy)}", flush=True)


if __name__ == "__main__":
    main()
