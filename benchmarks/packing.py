"""GPU packing on Alibaba's cluster-trace-gpu-v2023. docs/performance.md has the method."""

import argparse
import csv
import random
import statistics
from pathlib import Path

from raykorn.actors.core.partition import Partition
from raykorn.actors.core.queries.invariants import violations
from raykorn.protocol import messages as m
from raykorn.protocol.queues.config import Acl, PartitionConfig, QueueConfig
from raykorn.protocol.resources import CPU, GPU, MEMORY, MILLI, Resources, nonzero


def read(path: Path) -> list[Resources]:
    def size(row: dict[str, str]) -> Resources:
        gpu = (
            int(row["gpu"]) * MILLI if "gpu" in row else int(row["num_gpu"]) * int(row["gpu_milli"])
        )
        return nonzero({CPU: int(row["cpu_milli"]), MEMORY: int(row["memory_mib"]) << 20, GPU: gpu})

    with path.open(newline="") as file:
        return list(map(size, csv.DictReader(file)))


def allocated(nodes: list[Resources], pods: list[Resources], seed: int, packing: str) -> float:
    """The share of the GPUs. The core sees one pod at a time, and a pod that fails is withdrawn."""
    rng, stream, gpus = random.Random(seed), list(pods), sum(node[GPU] for node in nodes)
    wanted = sum(pod.get(GPU, 0) for pod in pods)
    while wanted < 1.3 * gpus:
        stream.append(rng.choice(pods))
        wanted += stream[-1].get(GPU, 0)
    rng.shuffle(stream)
    root = QueueConfig("root", False, properties={"raykorn.packing": packing}, submit_acl=Acl(True))
    core = Partition(PartitionConfig("default", [root, QueueConfig("root.default")]))
    setup = [m.SetNode(f"node-{number}", node) for number, node in enumerate(nodes)]
    for message in (*setup, m.AddApp("app", "user", keep=True), m.SnapshotEnd()):
        core.handle(message, 0)
    for number, pod in enumerate(stream):
        core.handle(m.Ask(str(number), "app", pod), 0)
        if not any(isinstance(decision, m.Granted) for decision in core.schedule(0)):
            core.handle(m.Release(str(number)), 0)
    assert not violations(core)
    return core.state.tree.root.used[GPU] / gpus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with the trace's two openb_*.csv files")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    nodes = read(options.folder / "openb_node_list_gpu_node.csv")
    pods = read(options.folder / "openb_pod_list_default.csv")
    for packing in ("default", "gpu"):
        shares = [allocated(nodes, pods, seed, packing) for seed in range(options.seeds)]
        mean, low, high = statistics.fmean(shares), min(shares), max(shares)
        print(f"raykorn.packing: {packing:8} {mean:.2%} of the GPUs ({low:.2%} to {high:.2%})")


if __name__ == "__main__":
    main()
