"""Reads Ray's nodes, and converts resources to and from Ray's names. Every call here blocks."""

import re
from collections.abc import Mapping

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raykorn.cluster.backends.ray.labels import BOOT_LABEL, ID_LABEL, NAME_LABEL
from raykorn.cluster.node import private
from raykorn.protocol.backend import NodeUp
from raykorn.protocol.resources import CPU, GPU, Resources, from_units, in_units, nonzero

_RAY_NAMES = {CPU: "CPU", GPU: "GPU"}
_OUR_NAMES = {theirs: ours for ours, theirs in _RAY_NAMES.items()}
_NOT_FOR_TASKS = ("node:", "object_store_memory", "accelerator_type:")


def to_ray(resources: Resources) -> dict[str, float]:
    return {_RAY_NAMES.get(name, name): amount for name, amount in in_units(resources).items()}


def from_ray(resources: Mapping[str, float]) -> Resources:
    amounts = {
        _OUR_NAMES.get(name, name): amount
        for name, amount in resources.items()
        if not name.startswith(_NOT_FOR_TASKS)
    }
    cpu_first = sorted(amounts.items(), key=lambda item: (item[0] != CPU, item[0]))
    return nonzero(from_units(dict(cpu_first)))


def live_nodes() -> dict[str, NodeUp]:
    """The nodes that can run tasks, by name. A node's generation is Ray's id for it."""
    nodes, deadlines = {}, private.draining_nodes()
    # Ray takes seconds to notice a death, so a node and its replacement can both seem alive.
    # The one that was started last wins.
    for node in sorted(private.alive_nodes(), key=lambda node: node.labels.get(BOOT_LABEL, "")):
        capacity, labels = from_ray(node.resources), dict(sorted(node.labels.items()))
        if CPU in capacity or GPU in capacity or BOOT_LABEL in labels:
            name = labels[NAME_LABEL] if BOOT_LABEL in labels else _make_name(node)
            for hidden in (NAME_LABEL, BOOT_LABEL, ID_LABEL):
                labels.pop(hidden, None)
            nodes[name] = NodeUp(
                name,
                node.id,
                capacity,
                labels,
                draining=node.id in deadlines,
                drain_deadline=deadlines.get(node.id),
            )
    return dict(sorted(nodes.items()))


def _make_name(node: private.RayNode) -> str:
    """Name a node that we did not start. Host names can repeat, so its id is included."""
    name = node.name if node.name != node.address else node.hostname.partition(".")[0]
    # The ids that Ray's fake node provider gives differ only at their ends.
    id = node.id[-6:] if node.id.startswith("f" * 12) else node.id[:6]
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '-', name)[:48]}-{id}"


def pinned_to(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def nodes_own_python() -> dict[str, str] | None:
    """The `runtime_env` for a task or an actor that we start on another node.

    On a joined cluster it would inherit our actors' Python, which only the head need have.
    """
    inherited = ray.get_runtime_context().runtime_env
    return {"py_executable": ""} if inherited.get("py_executable") else None
