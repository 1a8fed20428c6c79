"""Amounts of named resources.

Every amount is an integer: CPUs and GPUs in thousandths, memory in bytes, the rest as counted.
As a limit, a missing name means unlimited and zero means none.
"""

from collections.abc import Iterable, Mapping

Resources = dict[str, int]

CPU = "vcore"
MEMORY = "memory"
GPU = "nvidia.com/gpu"

MILLI = 1000
DIVISIBLE = (CPU, GPU)  # the resources that are counted in thousandths
LARGEST = 2**63 - 1  # the largest amount, as YuniKorn's are 64-bit integers

# What people type for the names that queues.yaml uses.
ALIASES = {"cpu": CPU, "cpus": CPU, "vcores": CPU, "mem": MEMORY, "gpu": GPU, "gpus": GPU}


def canonical(name: str) -> str:
    """The name under which a resource is counted."""
    lower = name.lower()
    return lower if lower in (CPU, MEMORY, GPU) else ALIASES.get(lower, name)


def total(parts: Iterable[Mapping[str, int]]) -> Resources:
    result: Resources = {}
    for part in parts:
        for name, amount in part.items():
            result[name] = result.get(name, 0) + amount
    return result


def times(resources: Mapping[str, int], factor: int) -> Resources:
    return {name: amount * factor for name, amount in resources.items()}


def nonzero(resources: Mapping[str, int]) -> Resources:
    return {name: amount for name, amount in resources.items() if amount}


def exceeding(resources: Mapping[str, int], limit: Mapping[str, int]) -> list[str]:
    """The names whose amount is above the limit."""
    return [name for name, amount in resources.items() if amount > limit.get(name, amount)]


def show_amount(name: str, amount: int) -> str:
    if name in DIVISIBLE:
        return f"{amount / MILLI:.3f}".rstrip("0").rstrip(".")
    if name == MEMORY:
        for power, unit in ((40, "Ti"), (30, "Gi"), (20, "Mi"), (10, "Ki")):
            if amount >= 2**power:
                return f"{amount / 2**power:.2f}".rstrip("0").rstrip(".") + unit
    return str(amount)


def show_name(name: str) -> str:
    return {CPU: "CPU", GPU: "GPU"}.get(name, name)


def show(resources: Mapping[str, int]) -> str:
    """For example `2 CPU, 4Gi memory`."""
    return ", ".join(f"{show_amount(name, n)} {show_name(name)}" for name, n in resources.items())


def in_units(resources: Mapping[str, int]) -> dict[str, float]:
    """For JSON that users read: whole CPUs and GPUs rather than thousandths."""
    return {
        name: amount if name not in DIVISIBLE else amount / MILLI
        for name, amount in resources.items()
    }


def from_units(resources: Mapping[str, float]) -> Resources:
    """The inverse of `in_units`."""
    return {
        name: round(amount * MILLI if name in DIVISIBLE else amount)
        for name, amount in resources.items()
    }
