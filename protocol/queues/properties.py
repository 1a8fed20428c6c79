"""Queue properties: their values, their defaults and what a child inherits."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.queues.config import PartitionConfig, parent_path
from raykorn.protocol.resources import CPU, GPU
from raykorn.protocol.units import LONGEST, parse_duration

LONGEST_BUDGET_PERIOD = 366 * 86400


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
    learns_runtimes: bool = False  # run times are predicted, and not taken to be the time limit
    half_life: float = 0.0  # of past usage in fair sharing; at zero the past does not count
    preempts_by_priority: bool = False  # an ask may evict lower priorities in its own leaf
    preempts_gangs: bool = False  # its gangs may preempt, and its task groups are evicted whole
    min_runtime: float = 0.0  # how long its tasks run before they may be evicted
    packs_gpus: bool = False
    max_priority: int | None = None  # the highest that anyone but its admins may ask for
    default_time_limit: float | None = None
    max_time_limit: float | None = None
    allows_ray_programs: bool = True
    # What it and all below it may use in a period, in seconds of one GPU and of one CPU.
    gpu_budget: float | None = None
    cpu_budget: float | None = None
    budget_period: float | None = None  # a sliding time, or None for the calendar month

    @property
    def time_limit(self) -> float | None:
        """What a job gets if it gives none."""
        return min(filter(None, [self.default_time_limit, self.max_time_limit]), default=None)

    @property
    def budgets(self) -> dict[str, float]:
        """By resource."""
        budgets = {GPU: self.gpu_budget, CPU: self.cpu_budget}
        return {name: seconds for name, seconds in budgets.items() if seconds is not None}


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


def _with_unit(text: str, example: str, longest: float = LONGEST) -> float:
    # A bare number would be seconds, where anyone would mean hours or days.
    if text.strip() != "0" and re.fullmatch(r"\s*[0-9.]+\s*", text):
        raise BadInput(f"{quote(text)} needs a unit, as in {example}")
    return parse_duration(text, longest)


def _time_limit(text: str) -> float | None:
    if text.lower() == "none":
        return None
    if not (seconds := _with_unit(text, "4h")):
        raise BadInput("a time limit must be above zero; none lifts it")
    return seconds


def _max_priority(text: str) -> int | None:
    return None if text.lower() == "none" else _offset(text)


def _budget(text: str) -> float:
    return _with_unit(text, "500h", longest=math.inf)  # a thousand GPUs use a century in 37 days


def _period(text: str) -> float | None:
    if text.lower() == "month":
        return None
    with suppress(BadInput):
        if 0 < (seconds := _with_unit(text, "7d")) <= LONGEST_BUDGET_PERIOD:
            return seconds
    raise BadInput(f"{quote(text)} is neither month nor a time of up to 366d, such as 7d")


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
    "raykorn.runtime": Property("learns_runtimes", _one_of({"limit": False, "learned": True})),
    "raykorn.fairshare.halflife": Property("half_life", parse_duration),
    "raykorn.preemption.priority": Property("preempts_by_priority", _switch),
    "raykorn.preemption.gangs": Property("preempts_gangs", _switch),
    "raykorn.preemption.minruntime": Property("min_runtime", parse_duration),
    "raykorn.packing": Property("packs_gpus", _one_of({"default": False, "gpu": True})),
    "raykorn.priority.max": Property("max_priority", _max_priority),
    "raykorn.timelimit.default": Property("default_time_limit", _time_limit),
    "raykorn.timelimit.max": Property("max_time_limit", _time_limit),
    "raykorn.ray": Property("allows_ray_programs", _switch),
    "raykorn.budget.gpu": Property("gpu_budget", _budget),
    "raykorn.budget.cpu": Property("cpu_budget", _budget),
    "raykorn.budget.period": Property("budget_period", _period),
}

# These spare YuniKorn from rescanning blocked asks. Our core does not rescan them.
WITHOUT_EFFECT = ("application.unschedasks.backoff", "application.unschedasks.backoff.delay")


def resolve_properties(own: Mapping[str, str], parent: QueueProperties | None) -> QueueProperties:
    """A queue's own properties, over those that it inherits.

    A value that cannot be read gives the default and not the parent's value, as in YuniKorn.
    """
    defaults = QueueProperties()
    parent = parent or defaults
    # A queue inherits all but its parent's fences and offset, and the budgets, which it shares.
    changes: dict[str, Any] = {
        "priority_fence": False,
        "priority_offset": 0,
        "gpu_budget": None,
        "cpu_budget": None,
        "preemption": "disabled" if parent.preemption == "disabled" else "default",
    }
    for name, (field, parse) in PROPERTIES.items():
        if name in own:
            changes[field] = getattr(defaults, field)
            with suppress(BadInput):
                changes[field] = parse(own[name])
    return replace(parent, **changes)


def resolve_tree(config: PartitionConfig) -> dict[str, QueueProperties]:
    """Each configured queue's properties, with those that it inherits, by path."""
    resolved: dict[str, QueueProperties] = {}
    for queue in config.queues:
        parent = resolved.get(parent_path(queue.path))
        resolved[queue.path] = resolve_properties(queue.properties, parent)
    return resolved
