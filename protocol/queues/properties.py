"""Queue properties: their values, their defaults and what a child inherits."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.units import parse_duration


class QueueProperties(Struct, frozen=True):
    """What a queue's properties say, with inheritance applied. Times are in seconds."""

    app_order: str = "fifo"  # or "fair"
    by_priority: bool = True  # its children or applications are sorted by priority first
    priority_fence: bool = False  # the priorities within it are hidden from its parent
    priority_offset: int = 0  # added to the priority that its parent sees
    preemption: str = "default"  # or "fence" or "disabled"
    preemption_delay: float = 30.0  # how long an ask waits before it may preempt
    quota_preemption_delay: float = 0.0  # how long it may stay over its maximum; zero for ever

    # Raykorn's own. Each default leaves YuniKorn's behaviour as it is.
    reservation: str = "node"  # or "backfill" or "strict"
    smallest_first: bool = False
    max_age: float = 86400.0  # under smallest-first, an application older than this goes first
    half_life: float = 0.0  # of past usage in fair sharing; at zero the past does not count
    preempts_by_priority: bool = False  # an ask may evict lower priorities in its own leaf
    preempts_gangs: bool = False  # its gangs may preempt, and its task groups are evicted whole
    min_runtime: float = 0.0  # how long its tasks run before they may be evicted
    packs_gpus: bool = False


class Property(NamedTuple):
    field: str  # of QueueProperties
    parse: Callable[[str], Any]  # raises BadInput


def _one_of(choices: Mapping[str, Any]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if text.lower() not in choices:
            raise BadInput(f"{quote(text)} is not one of {', '.join(choices)}")
        return choices[text.lower()]

    return parse


def _word(*words: str) -> Callable[[str], Any]:
    return _one_of({word: word for word in words})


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

RAYKORN_PREFIX = "raykorn."
PROPERTIES = {
    "application.sort.policy": Property(
        "app_order", _one_of({"fifo": "fifo", "fair": "fair", "stateaware": "fifo"})
    ),
    "application.sort.priority": Property("by_priority", _switch),
    "priority.policy": Property("priority_fence", _one_of({"default": False, "fence": True})),
    "priority.offset": Property("priority_offset", _offset),
    "preemption.policy": Property("preemption", _word("default", "fence", "disabled")),
    "preemption.delay": Property("preemption_delay", _positive_delay),
    "quota.preemption.delay": Property("quota_preemption_delay", _delay),
    "raykorn.reservation": Property("reservation", _word("node", "backfill", "strict")),
    "raykorn.order": Property(
        "smallest_first", _one_of({"default": False, "smallest-first": True})
    ),
    "raykorn.order.age": Property("max_age", parse_duration),
    "raykorn.fairshare.halflife": Property("half_life", parse_duration),
    "raykorn.preemption.priority": Property("preempts_by_priority", _switch),
    "raykorn.preemption.gangs": Property("preempts_gangs", _switch),
    "raykorn.preemption.minruntime": Property("min_runtime", parse_duration),
    "raykorn.packing": Property("packs_gpus", _one_of({"default": False, "gpu": True})),
}

# These spare YuniKorn from rescanning blocked asks. Our core does not rescan them.
WITHOUT_EFFECT = ("application.unschedasks.backoff", "application.unschedasks.backoff.delay")


def resolve_properties(own: Mapping[str, str], parent: QueueProperties | None) -> QueueProperties:
    """A queue's own properties, over those that it inherits.

    A value that cannot be read gives the default and not the parent's value, as in YuniKorn.
    """
    defaults = QueueProperties()
    parent = parent or defaults
    # A queue inherits all but its parent's fences and offset.
    changes: dict[str, Any] = {
        "priority_fence": False,
        "priority_offset": 0,
        "preemption": "disabled" if parent.preemption == "disabled" else "default",
    }
    for name, (field, parse) in PROPERTIES.items():
        if name in own:
            changes[field] = getattr(defaults, field)
            with suppress(BadInput):
                changes[field] = parse(own[name])
    return replace(parent, **changes)
