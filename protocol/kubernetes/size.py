"""Parses Kubernetes' quantities, and works out a pod's effective resource requests."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from decimal import MAX_EMAX, MIN_EMIN, ROUND_CEILING, Context, Decimal, localcontext
from functools import lru_cache

from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.kubernetes.objects import Container, Pod
from raykorn.protocol.resources import CPU, DIVISIBLE, LARGEST, MEMORY, MILLI, Resources

PODS = "pods"

_QUANTITY = re.compile(r"([+-]?[0-9]*(?:\.[0-9]*)?)(?:[eE]([+-]?[0-9]+)|([A-Za-z]{0,2}))")
_SCALES = {"": Decimal(1)} | {letter: Decimal(1000) ** -n for n, letter in enumerate("mun", 1)}
for _power, _letter in enumerate("kMGTPE", start=1):
    _SCALES |= {_letter: Decimal(1000**_power), f"{_letter.upper()}i": Decimal(1024**_power)}
_ROUNDING_UP = Context(prec=60, rounding=ROUND_CEILING, Emin=MIN_EMIN, Emax=MAX_EMAX)


def amounts(quantities: Mapping[str, object]) -> Counter[str]:
    """Kubernetes' quantities in Raykorn's resource names and units, rounded up."""
    found = Counter[str]()
    for given_name, quantity in quantities.items():
        name = CPU if given_name == "cpu" else given_name
        found[name] = parse_quantity(str(quantity), name in DIVISIBLE)
    return found


@lru_cache(maxsize=4096)
def parse_quantity(text: str, in_thousandths: bool = False) -> int:
    """Rounded up. The API server takes any number of digits, so it is cut to 64 bits."""
    match = _QUANTITY.fullmatch(text.strip())
    if not match or not any(map(str.isdigit, match[1])) or (match[3] or "") not in _SCALES:
        raise BadInput(f"{quote(text)} is not a quantity")
    with localcontext(_ROUNDING_UP):
        value = Decimal(match[1]).scaleb(_within(Decimal(match[2] or 0), 10**6))
        value *= _SCALES[match[3] or ""] * (MILLI if in_thousandths else 1)
        return math.ceil(_within(value, LARGEST))


def _within(value: Decimal, limit: int) -> Decimal:
    return max(min(value, Decimal(limit)), Decimal(-limit))


def pod_size(pod: Pod) -> Resources:
    """What the pod takes from its node, by Kubernetes' rules.

    That is the larger of its containers' sum and its peak during initialization, with sidecars
    counted in both, plus its overhead. Between `Counter`s, `|` takes the larger of each amount.
    """
    spec, status = pod.spec, pod.status
    statuses = {c.name: c for c in (*status.container_statuses, *status.init_container_statuses)}
    resize_infeasible = pod.condition("PodResizePending").reason == "Infeasible"

    def size(container: Container) -> Counter[str]:
        wanted = amounts(container.resources.requests if container.resources else {})
        if (reported := statuses.get(container.name)) is None:
            return wanted
        actual = amounts(reported.resources.requests if reported.resources else {})
        if resize_infeasible and reported.resources:
            return actual
        # During a resize it may hold the old amount or the new one, so count the larger.
        return wanted | actual | amounts(reported.allocated_resources)

    sidecars, init_peak = Counter[str](), Counter[str]()
    for container in spec.init_containers:
        during_init = sidecars + size(container)
        init_peak |= during_init
        if container.restart_policy == "Always":
            sidecars = during_init
    whole = sum(map(size, spec.containers), sidecars) | init_peak
    for name, amount in amounts(spec.resources.requests if spec.resources else {}).items():
        if name in (CPU, MEMORY) or name.startswith("hugepages-"):
            whole[name] = amount  # a pod-level request replaces the containers'
    whole += amounts(spec.overhead) + Counter({PODS: 1})
    return {name: min(amount, LARGEST) for name, amount in sorted(whole.items())}
