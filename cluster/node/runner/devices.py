"""The variables that tell each vendor's libraries which devices a task may use.

Ray numbers only the devices that the raylet can see. So an index is looked up in the raylet's own
value of the variable, if it has one.
"""

from __future__ import annotations

import os
from itertools import count, islice

from .raylet import Raylet

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
LEVEL_ZERO, ONEAPI = "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"
GPU_MASKS = (CUDA, HIP, LEVEL_ZERO)  # each is a plain list of devices

# The accelerators that Ray does not count as GPUs, by the name of their resource.
ACCELERATORS = {
    "neuron_cores": "NEURON_RT_VISIBLE_CORES",
    "TPU": "TPU_VISIBLE_CHIPS",
    "HPU": "HABANA_VISIBLE_MODULES",
    "NPU": "ASCEND_RT_VISIBLE_DEVICES",
    "MLU": "CN_VISIBLE_DEVICES",
    "RBLN": "RBLN_DEVICES",
    "FURIOSA": "FURIOSA_DEVICES",
    "MBLT": "QBRUNTIME_VISIBLE_DEVICES",
    "TTNPU": "TT_VISIBLE_DEVICES",
}
DEVICE_VARIABLES = (
    *(*GPU_MASKS, ROCR, ONEAPI, *ACCELERATORS.values()),
    *("GPU_DEVICE_ORDINAL", "NVIDIA_VISIBLE_DEVICES", "TPU_VISIBLE_DEVICES"),  # we never set these
)

_ONEAPI_PREFIX = "level_zero:"
_TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1"}  # libtpu must be told the shape of a part of a host


class Devices:
    def __init__(self, raylet: Raylet) -> None:
        self._env = raylet.env
        self._gpu_variables = _gpu_variables(raylet)
        self._accelerators = [
            name
            for name, variable in ACCELERATORS.items()
            if name in raylet.resources or variable in raylet.env
        ]
        # Ray tells the shim which GPUs a task has. Other accelerators are chosen here.
        self._taken: dict[str, dict[str, list[int]]] = {}  # by attempt's key, then by resource

    def gpu_variables(self, indexes: list[int]) -> dict[str, str]:
        variables = {name: self._listed(name, indexes) for name in self._gpu_variables}
        if ONEAPI in variables:
            listed = variables[ONEAPI]
            variables[ONEAPI] = _ONEAPI_PREFIX + listed if listed else f"!{_ONEAPI_PREFIX}*"
        return variables

    def take_accelerators(self, key: str, resources: dict[str, int]) -> dict[str, str]:
        """Give the attempt the lowest free indexes, until `release`. Returns its variables."""
        variables = {}
        for name in self._accelerators:
            busy = {index for held in self._taken.values() for index in held.get(name, ())}
            free = (index for index in count() if index not in busy)
            indexes = list(islice(free, resources.get(name, 0)))
            self._taken.setdefault(key, {})[name] = indexes
            prefix = "npu:" if name == "FURIOSA" else ""
            variables[ACCELERATORS[name]] = self._listed(ACCELERATORS[name], indexes, prefix)
            if name == "TPU" and (bounds := _TPU_BOUNDS.get(len(indexes))):
                variables |= {"TPU_CHIPS_PER_HOST_BOUNDS": bounds, "TPU_HOST_BOUNDS": "1,1,1"}
        return variables

    def release(self, key: str) -> None:
        self._taken.pop(key, None)

    def _listed(self, variable: str, indexes: list[int], prefix: str = "") -> str:
        mask = self._env.get(variable, "")
        if variable in (CUDA, HIP):  # AMD's libraries read both, so the two must agree
            mask = mask or self._env.get(HIP) or self._env.get(CUDA, "")
        visible = mask.removeprefix(_ONEAPI_PREFIX).split(",")
        if visible[0] in ("", "*", "gpu"):
            visible = []
        names = (visible[n] if n < len(visible) else f"{prefix}{n}" for n in indexes)
        return ",".join(dict.fromkeys(names))  # a local node may declare one device twice


def _gpu_variables(raylet: Raylet) -> list[str]:
    """CUDA's, and that of the node's own vendor. Another vendor's would confuse some libraries."""
    env = raylet.env
    types = " ".join(name for name in raylet.resources if name.startswith("accelerator_type:"))
    found = [CUDA]
    if HIP in env or ROCR in env or ":AMD" in types or os.path.exists("/dev/kfd"):
        found.append(HIP)
    if LEVEL_ZERO not in env and env.get(ONEAPI, "").startswith(_ONEAPI_PREFIX):
        found.append(ONEAPI)
    elif LEVEL_ZERO in env or ":Intel-GPU" in types:
        found.append(LEVEL_ZERO)
    return found
