"""Applications, and the one record that is first an ask and then its allocation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import TYPE_CHECKING

from raykorn.actors.core.ranking import Key
from raykorn.actors.core.shapes import Shape
from raykorn.protocol.messages import AddApp, AppState, Ask, Devices
from raykorn.protocol.resources import Resources

if TYPE_CHECKING:
    from raykorn.actors.core.backlog import Lane
    from raykorn.actors.core.nodes import Node
    from raykorn.actors.core.queues import Queue
    from raykorn.actors.core.quota import Quota


class Request:
    """Waiting while it has a `lane`, holding room while it has a `node`; never both."""

    __slots__ = (
        "key", "app", "shape", "priority", "serial", "asked", "since", "task_group",
        "placeholder", "preemptible", "may_preempt", "gang", "lane", "node", "devices", "granted",
        "leaving",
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
        self.gang: list[Request] | None = None  # while it waits; the first stands for all
        self.lane: Lane | None = None
        self.node: Node | None = None
        self.devices: Devices = ()
        self.granted = False  # room held without a grant is a claim
        self.leaving = False


class App:
    __slots__ = (
        "id", "user", "groups", "serial", "keep", "queue", "state", "requests", "used",
        "quotas", "limits", "books", "has_slot", "lanes", "priorities", "priority", "rank",
    )  # fmt: skip

    def __init__(self, message: AddApp, groups: list[str], queue: Queue, serial: int) -> None:
        self.id = message.id
        self.user = message.user
        self.groups = groups
        self.serial = serial
        self.keep = message.keep
        self.queue = queue
        self.state = AppState.NEW
        self.requests: dict[str, Request] = {}
        self.used: Resources = defaultdict(int)

        # Kept by the ledger.
        self.quotas: tuple[Quota, ...] = ()  # all that it is charged to
        self.limits: tuple[Quota, ...] = ()  # those of them that bound anything
        self.books: tuple[Resources, ...] = ()
        self.has_slot = False  # it counts against maxapplications

        # Kept by the backlog.
        self.lanes: dict[Hashable, Lane] = {}
        self.priorities: dict[int, int] = {}
        self.priority: int | None = None  # of its highest waiting ask
        self.rank: Key = ()
