"""Applications, and the one record that is first an ask and then its allocation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from raykorn.actors.core.ranking import Key
from raykorn.actors.core.shapes import Shape
from raykorn.protocol.messages import AddApp, AppState, Ask, Devices
from raykorn.protocol.resources import Resources, total

if TYPE_CHECKING:
    from raykorn.actors.core.lines import Lane
    from raykorn.actors.core.model.nodes import Node
    from raykorn.actors.core.model.queues import Queue
    from raykorn.actors.core.model.quota import Quota
    from raykorn.actors.core.policies.fair_share import Trail

TASK_GROUPS = "task groups"  # as a unit: all of an application's


class Request:
    """Waiting while it has a `lane`, holding room while it has a `node`; never both."""

    __slots__ = (
        "key", "app", "shape", "priority", "serial", "asked", "since", "task_group",
        "placeholder", "preemptible", "may_preempt", "gang", "lane", "node", "devices", "granted",
        "leaving", "limit", "unit",
    )  # fmt: skip

    def __init__(self, ask: Ask, app: App, shape: Shape, serial: int, now: float) -> None:
        self.key = ask.key
        self.app = app
        self.shape = shape
        self.priority = ask.priority
        self.serial = serial
        self.asked = self.since = now if ask.since is None else ask.since
        self.task_group = ask.task_group
        self.placeholder = ask.placeholder
        self.preemptible = ask.preemptible
        self.may_preempt = ask.may_preempt
        self.gang: Party | None = None  # while it waits
        self.lane: Lane | None = None
        self.node: Node | None = None
        self.devices: Devices = ()
        self.granted = False  # room held without a grant is a claim
        self.leaving = False
        self.limit = ask.max_runtime
        self.unit = ask.gang_id or (TASK_GROUPS if ask.task_group else "")

    @property
    def ends(self) -> float:
        """When its room is free again at the latest."""
        if self.leaving:
            return self.since
        return self.since + self.limit if self.granted else inf


class Party(NamedTuple):
    """An atomic gang that waits. In the backlog, its first member stands for all."""

    members: list[Request]
    shape: Shape


class Unit:
    """A gang's running members, which preemption weighs as one large allocation."""

    def __init__(self) -> None:
        self.members: dict[Request, None] = {}
        self.priority = -inf
        self.since = -inf
        self._shape: Shape | None = None

    @property
    def shape(self) -> Shape:
        self._shape = self._shape or Shape(total(one.shape.resources for one in self.members))
        return self._shape

    def add(self, member: Request) -> None:
        self.members[member], self._shape = None, None
        self.priority, self.since = (
            max(self.priority, member.priority),
            max(self.since, member.since),
        )

    def discard(self, member: Request) -> None:
        self.members.pop(member, None)
        self._shape = None


class App:
    __slots__ = (
        "id", "user", "groups", "serial", "keep", "queue", "state", "requests", "used",
        "quotas", "limits", "books", "has_slot", "lanes", "priorities", "priority", "rank",
        "since", "aged", "units", "trails", "own_trail", "counts_slots",
    )  # fmt: skip

    def __init__(
        self, message: AddApp, groups: list[str], queue: Queue, serial: int, now: float
    ) -> None:
        self.id = message.id
        self.user = message.user
        self.groups = groups
        self.serial = serial
        self.keep = message.keep
        self.queue = queue
        self.state = AppState.NEW
        self.requests: dict[str, Request] = {}
        self.used: Resources = defaultdict(int)
        self.since = now if message.since is None else message.since
        self.aged = False  # it has waited so long that its size no longer counts
        self.units: dict[str, Unit] = {}

        # Kept by the ledger.
        self.quotas: tuple[Quota, ...] = ()  # all that it is charged to
        self.limits: tuple[Quota, ...] = ()  # those of them that bound anything
        self.counts_slots = False  # one of those has maxapplications
        self.books: tuple[Resources, ...] = ()
        self.has_slot = False  # it counts against maxapplications
        self.trails: tuple[Trail, ...] = ()  # where its use is remembered
        self.own_trail: Trail | None = None  # of those, its user's

        # Kept by the backlog.
        self.lanes: dict[Hashable, Lane] = {}
        self.priorities: dict[int, int] = {}
        self.priority: int | None = None  # of its highest waiting ask
        self.rank: Key = ()
