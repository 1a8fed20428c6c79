"""Ray's nodes and resources in our terms, and back."""

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raykorn.cluster.backends.ray.labels import BOOT_LABEL, NAME_LABEL
from raykorn.protocol.backend import NodeUp
from raykorn.protocol.resources import CPU, GPU, Resources, from_units, in_units, nonzero

_RAY_NAMES = {CPU: "CPU", GPU: "GPU"}
_OUR_NAMES = {theirs: ours for ours, theirs in _RAY_NAMES.items()}
_NOT_FOR_TASKS = ("node:", "object_store_memory", "accelerator_type:")


def to_ray(resources: Resources) -> dict[str, float]:
    return {_RAY_NAMES.get(name, name): amount for name, amount in in_units(resources).items()}


def live_nodes() -> dict[str, NodeUp]:
    """A node's generation is Ray's id for it. This call blocks."""
    named = [n for n in ray.nodes() if n["Alive"] and NAME_LABEL in n["Labels"]]
    nodes = {}
    # Ray takes seconds to notice a death, so a node and its successor can both seem alive.
    for node in sorted(named, key=lambda node: int(node["Labels"][BOOT_LABEL])):
        name, labels = node["Labels"][NAME_LABEL], node["Labels"].items()
        amounts = {
            _OUR_NAMES.get(resource, resource): amount
            for resource, amount in node["Resources"].items()
            if not resource.startswith(_NOT_FOR_TASKS)
        }
        own_labels = {k: v for k, v in sorted(labels) if not k.startswith(("ray.io/", "raykorn/"))}
        capacity = nonzero(from_units(dict(sorted(amounts.items(), key=_cpu_first))))
        nodes[name] = NodeUp(name, node["NodeID"], capacity, own_labels)
    return dict(sorted(nodes.items()))


def pinned_to(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def _cpu_first(item: tuple[str, float]) -> tuple[bool, str]:
    return (item[0] != CPU, item[0])
