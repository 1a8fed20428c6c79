"""Queue properties: their values, their defaults and what a child inherits."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.units import parse_duration


class Policy(NamedTuple):
    app_order: str = "fifo"
    by_priority: bool = True
    priority_fence: bool = False
    priority_offset: int = 0
    preemption: str = "default"
    preemption_delay: float = 30.0
    quota_delay: float = 0.0  # zero turns quota preemption off
    # Our own. Each default leaves YuniKorn's behaviour as it is.
    reservation: str = "node"
    smallest_first: bool = False
    age: float = 86400.0
    half_life: float = 0.0
    preempts_by_priority: bool = False
    whole_gangs: bool = False
    min_runtime: float = 0.0
    packs_gpus: bool = False


def _one_of(choices: Mapping[str, Any]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if text.lower() not in choices:
            raise BadInput(f"{quote(text)} is not one of {', '.join(choices)}")
        return choices[text.lower()]

    return parse


def _offset(text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,10}", text) or not -(2**31) <= int(text) < 2**31:
        raise BadInput(f"{quote(text)} is not a 32-bit whole number")
    return int(text)


def _delay(text: str) -> float:
    # YuniKorn reads these with Go's rules, and the file must mean the same here.
    if text != "0" and not re.fullmatch(r"[0-9.][0-9.nuµmsh]*[smh]", text):
        raise BadInput(f"{quote(text)} is not a duration with a unit, such as 30s or 1h30m")
    return parse_duration(text)


def _positive_delay(text: str) -> float:
    if not (seconds := _delay(text)):
        raise BadInput("the delay must be above zero")
    return seconds


_switch = _one_of({"enabled": True, "disabled": False})

OURS = "raykorn."
# property: (the field of Policy that it sets, how to read it)
PROPERTIES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "application.sort.policy": (
        "app_order",
        _one_of({"fifo": "fifo", "fair": "fair", "stateaware": "fifo"}),
    ),
    "application.sort.priority": ("by_priority", _switch),
    "priority.policy": ("priority_fence", _one_of({"default": False, "fence": True})),
    "priority.offset": ("priority_offset", _offset),
    "preemption.policy": ("preemption", _one_of({p: p for p in ("default", "fence", "disabled")})),
    "preemption.delay": ("preemption_delay", _positive_delay),
    "quota.preemption.delay": ("quota_delay", _delay),
    "raykorn.reservation": ("reservation", _one_of({p: p for p in ("node", "backfill", "strict")})),
    "raykorn.order": ("smallest_first", _one_of({"default": False, "smallest-first": True})),
    "raykorn.order.age": ("age", parse_duration),
    "raykorn.fairshare.halflife": ("half_life", parse_duration),
    "raykorn.preemption.priority": ("preempts_by_priority", _switch),
    "raykorn.preemption.gangs": ("whole_gangs", _switch),
    "raykorn.preemption.minruntime": ("min_runtime", parse_duration),
    "raykorn.packing": ("packs_gpus", _one_of({"default": False, "gpu": True})),
}

# These spare YuniKorn from rescanning blocked asks. Our core does not rescan them.
WITHOUT_EFFECT = ("application.unschedasks.backoff", "application.unschedasks.backoff.delay")


def policy_of(properties: Mapping[str, str], parent: Policy) -> Policy:
    """A queue's policy. A value that cannot be read gives the default, as in YuniKorn."""
    values = parent._replace(
        priority_fence=False,
        priority_offset=0,
        preemption="disabled" if parent.preemption == "disabled" else "default",
    )._asdict()
    for name, (field, parse) in PROPERTIES.items():
        if name in properties:
            values[field] = Policy._field_defaults[field]
            with suppress(BadInput):
                values[field] = parse(properties[name])
    return Policy(**values)
