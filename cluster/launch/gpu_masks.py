"""Shares the GPUs that `up` may see among the nodes of a local cluster.

Declared GPUs need not exist, but Ray refuses more than are visible. So the visible ones are dealt
out in turn, and again from the first if there are too few. No task gets one that was hidden.
"""

from collections.abc import Mapping
from itertools import cycle, islice, takewhile

from raykorn.cluster.node.runner.devices import GPU_MASKS

NO_DEVICE = "-1"


def gpu_masks(env: Mapping[str, str], gpus: Mapping[str, int], node: str) -> dict[str, str]:
    """One node's values of the masks that are set. `gpus` is what each node declares, in order."""
    first = sum(gpus[name] for name in takewhile(lambda name: name != node, gpus))
    return {
        variable: ",".join(islice(cycle(devices or [NO_DEVICE]), first, first + gpus[node]))
        for variable, devices in _visible(env).items()
        if gpus[node]
    }


def mask_warnings(env: Mapping[str, str], gpus: Mapping[str, int]) -> list[str]:
    declared = sum(gpus.values())
    return [
        f"the nodes declare {declared} GPUs and {variable} shows {len(devices)}, so tasks"
        f" {'will share those' if devices else 'will see none'}"
        for variable, devices in _visible(env).items()
        if len(devices) < declared
    ]


def _visible(env: Mapping[str, str]) -> dict[str, list[str]]:
    return {name: list(filter(None, env[name].split(","))) for name in GPU_MASKS if name in env}
