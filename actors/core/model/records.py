"""Applications, and the one record that is first an ask and then its allocation."""

from __future__ import annotations

from collections import defaultdict
from math import inf
from typing import NamedTuple, Protocol

from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.shapes import Shape
from raykorn.protocol.messages import AddApp, AppState, Ask, Devices
from raykorn.protocol.resources import Resources, total

TASK_GROUPS = "task groups"  # the gang id shared by the members of all an application's task groups


class Request:
    """An ask, and later its allocation.

    state       node    granted   stopping
    waiting     None    False     False
    nominated   set     False     False      it is charged, and waits for its victims to stop
    running     set     True      False
    stopping    set     True      True       it has been evicted, and is charged until released
    """

    __slots__ = (
        "key", "app", "shape", "priority", "serial", "asked_at", "since", "max_runtime",
        "task_group", "placeholder", "preemptible", "may_preempt", "gang_id", "pending_gang",
        "node", "devices", "granted", "stopping", "allocation_tags", "originator",
        "used_placeholder",
    )  # fmt: skip

    def __init__(self, ask: Ask, app: App, shape: Shape, serial: int, now: float) -> None:
        self.key = ask.key  # unique in the partition
        self.app = app
        self.shape = shape
        self.priority = ask.priority if app.priority is None else app.priority
        self.serial = serial  # its place in the order of arrival
        # When it began to wait, or once granted, to run.
        self.since = now if ask.since is None else ask.since
        self.asked_at = self.since if ask.asked_at is None else ask.asked_at
        self.max_runtime = ask.max_runtime  # infinite if it has no time limit
        self.task_group = ask.task_group  # in a YuniKorn gang, the name of its task group
        self.placeholder = ask.placeholder  # it only holds capacity for a member of that group
        self.preemptible = ask.preemptible  # if not, it is evicted only after those that are
        self.may_preempt = ask.may_preempt
        self.gang_id = ask.gang_id or (TASK_GROUPS if ask.task_group else "")
        self.pending_gang: PendingGang | None = None  # its atomic gang, until that is granted
        self.node: Node | None = None  # where it is charged
        self.devices: Devices = ()  # the GPUs that it is charged for there
        self.granted = False
        self.stopping = False
        # These are only reported.
        self.allocation_tags = ask.allocation_tags or None
        self.originator = ask.originator
        self.used_placeholder = ask.used_placeholder

    @property
    def is_permanent(self) -> bool:
        """Like a DaemonSet's pod, it has no end, and nothing may evict it."""
        return bool(self.shape.required_node) and self.max_runtime == inf and not self.stopping

    @property
    def ends_by(self) -> float:
        """The latest time at which its capacity is free again. In the past, if it is stopping."""
        if self.stopping:
            return self.since
        return self.since + self.max_runtime if self.granted else inf

    @property
    def full_shape(self) -> Shape:
        """What must fit for it to start: its own shape, or its whole gang's."""
        return self.pending_gang.shape if self.pending_gang else self.shape

    def with_pending_gang(self) -> list[Request]:
        """The asks that can only be granted together with it, itself included."""
        return self.pending_gang.members if self.pending_gang else [self]


class PendingGang(NamedTuple):
    """An atomic gang that waits. In the backlog, its first member stands for all."""

    members: list[Request]
    shape: Shape


class RunningGang:
    """A gang's running members, which are evicted together like one large allocation."""

    def __init__(self) -> None:
        self.members: dict[Request, None] = {}  # an ordered set
        self.priority = -inf  # the highest that any member has had
        self.since = -inf  # when the last member started
        self._shape: Shape | None = None  # the sum over the members, computed on demand

    @property
    def shape(self) -> Shape:
        if self._shape is None:
            self._shape = Shape(total(member.shape.resources for member in self.members))
        return self._shape

    def add(self, member: Request) -> None:
        self.members[member] = None
        self.priority = max(self.priority, member.priority)
        self.since = max(self.since, member.since)
        self._shape = None

    def discard(self, member: Request) -> None:
        self.members.pop(member, None)
        self._shape = None


class Meter(Protocol):
    """A further sum of usage, which the ledger keeps up to date for whoever added it."""

    used: Resources

    def before_change(self) -> None:
        """Called before each lasting change of `used`, and not for a trial."""


class App:
    __slots__ = (
        "id", "user", "groups", "queue", "serial", "submitted_at", "keep", "state", "requests",
        "running_gangs", "used", "quotas", "limits", "has_max_apps", "counts_as_running",
        "meters", "usage_sums", "priority", "demands", "programs",
    )  # fmt: skip

    def __init__(
        self, message: AddApp, groups: list[str], queue: Queue, serial: int, now: float
    ) -> None:
        self.id = message.id
        self.user = message.user
        self.groups = groups  # the user's
        self.queue = queue  # a leaf
        self.serial = serial  # its place in the order of arrival
        self.submitted_at = now if message.since is None else message.since
        self.keep = message.keep  # it lives until it is removed, even with no asks
        self.priority: int | None = None  # once it has been updated, that of all its asks
        self.demands = message.demands  # what a job needs, even while it has no asks
        self.programs = message.programs  # digests of what it runs
        self.state = AppState.NEW
        self.requests: dict[str, Request] = {}  # its asks and allocations, by key
        self.running_gangs: dict[str, RunningGang] = {}  # by gang id

        # Its account, which only the ledger changes.
        self.used: Resources = defaultdict(int)
        self.quotas: tuple[Quota, ...] = ()  # its queues, and its user's and group's limits
        self.limits: tuple[Quota, ...] = ()  # those of the quotas that bound anything
        self.has_max_apps = False  # one of those sets `maxapplications`
        self.counts_as_running = False  # from its first charge until it has no requests left
        self.meters: tuple[Meter, ...] = ()
        # Every sum that a charge adds to: its own `used`, then each quota's and each meter's.
        self.usage_sums: tuple[Resources, ...] = ()
