"""The interface of a policy, and the set of policies that one partition runs.

A policy overrides only the methods that it needs, and keeps its own state. Every partition has
one of each policy in `table.py`, so a policy reads a queue's properties to see if it applies.

    what it admits            refuses
    what it blocks            blocks, class_key, approve, screen
    what it ranks             rank, goes_first, planned_runtime
    when it acts              next_wake, advance, before_grants, review, can_make_room_for
    what it saves             save, restore, copy_from
    what it tells a query     explain_ask, explain_app, violations

`blocks` and `next_wake` are enough for a policy that only holds asks back. `why` then shows its
obstacle, and the blocked asks reserve nothing, evict nothing and are not shown to an autoscaler.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple, TypeVar, cast

from typing_extensions import Self

from raykorn.actors.core.model.node_search import Placement
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.backlog import Backlog
from raykorn.actors.core.pending.hooks import BacklogHooks, Screen
from raykorn.actors.core.pending.nominations import Nominations
from raykorn.actors.core.pending.records import EquivalenceClass, Order
from raykorn.protocol.messages import AddApp, Message
from raykorn.protocol.views import Obstacle


class Review(NamedTuple):
    """The outcome of `Policy.review`."""

    changed: bool = False  # another pass may now be able to grant something
    again_at: float | None = None  # when to review again even if nothing changes


class Listener:
    """The events from which a policy keeps its own state up to date."""

    def on_configured(self) -> None:
        """The partition has its first configuration, or a new one."""

    def on_app_opened(self, app: App) -> None:
        """An application has been admitted. A reload closes all of them and opens them again."""

    def on_app_closed(self, app: App) -> None:
        """An application has been removed, or a reload is about to open it again."""

    def on_app_removed(self, app: App) -> None:
        """An application has been closed for good."""

    def on_request_added(self, request: Request) -> None:
        """An ask has arrived, or an allocation that already runs."""

    def on_time_limit_changed(self, request: Request) -> None:
        """An ask or an allocation has a new `max_runtime`."""

    def on_task_succeeded(self, request: Request, runtime: float) -> None:
        """A request has been released, and its task succeeded after so many seconds."""

    def on_ask_dequeued(self, request: Request) -> None:
        """An ask has left the backlog, to be granted, nominated or released."""

    def on_class_added(self, ask_class: EquivalenceClass) -> None:
        """A class is about to get its first ask."""

    def on_class_removed(self, ask_class: EquivalenceClass) -> None:
        """A class has lost its last ask."""

    def on_capacity_changed(self) -> None:
        """Nodes have come, gone or changed size since the last pass, and so have all shares."""

    def on_node_removed(self, node: Node) -> None:
        """A node is about to be removed, and its allocations have ended."""


class Policy(Listener):
    releases_unblock = True  # a release may change the answer of `blocks`

    def __init__(self, policies: Policies) -> None:
        self.state = policies.state
        self.backlog = policies.backlog
        self.policies = policies  # for a policy that must respect another's reservations
        self.has_unsaved_state = False  # while it is set, `save` is called every few seconds

    # What it admits

    def refuses(self, app: AddApp, leaf: Queue) -> str:
        """Why a new application may not enter the leaf, or "" if it may."""
        return ""

    # What it blocks

    def blocks(self, ask_class: EquivalenceClass) -> Obstacle | None:
        """What forbids the asks of this class to start now, on any node. It changes nothing.

        A blocked class is asked about again after a reload, at `next_wake` and, with
        `releases_unblock`, after any release. Nominated asks and a placeholder's successor already
        hold their capacity, and go ahead.
        """
        return None

    def class_key(self, app: App) -> Hashable:
        """Applications with different keys never share a class, so each can be treated apart.

        Their association is ranked again when the usage of an application with its key changes.
        """
        return None

    def approve(
        self, request: Request, ask_class: EquivalenceClass, placement: Placement
    ) -> Placement | None:
        """The last word before a grant: this placement, another, or None.

        A policy that returns None must first call the backlog's `hold_back`.
        """
        return placement

    def screen(self) -> Screen | None:
        """For one search of the backlog. With none, `approve` sees every class that fits."""
        return None

    # What it ranks

    def rank(self, queue: Queue, order: Order) -> Order:
        """How the queue is served, given the answer of the policies before this one.

        It is asked when a queue gets its first application, and again after a reload.
        """
        return order

    def goes_first(self, ask_class: EquivalenceClass) -> Request | None:
        """A waiting ask to serve before the class whose turn it is. It must be schedulable."""
        return None

    def planned_runtime(self, app: App, max_runtime: float) -> float:
        """How long backfill takes an ask with this time limit to run. Never longer.

        If its answer changes, a policy must call the backlog's `planned_runtime_changed`.
        """
        return max_runtime

    # When it acts

    def next_wake(self) -> float | None:
        """When it needs a pass even if no message comes, as when `blocks` would change its answer.

        It is asked after each pass. The present time asks for the next pass at once.
        """
        return None

    def advance(self) -> None:
        """Bring its state up to `state.now`. It is called at the start of each pass."""

    def before_grants(self) -> None:
        """Grant what does not wait in the backlog. It is called in each pass."""

    def review(self) -> Review:
        """Preempt or reserve for what is still waiting. It runs at most twice a second.

        To look at the classes, use a `Sweep`, which bounds the work.
        """
        return Review()

    def can_make_room_for(self, request: Request) -> bool:
        """Whether a review could now free what the waiting ask lacks. It changes nothing."""
        return False

    # What it saves

    def save(self, now: float) -> list[Message]:
        """Messages for the shim to journal. They come back to `restore` in the next snapshot."""
        return []

    def restore(self, message: Message) -> None:
        """Every policy is offered each message that is for a policy, and takes its own."""

    def copy_from(self, original: Self) -> None:
        """Take the state that an estimate needs. Nodes, applications and asks are copied."""

    # What it tells a query

    def explain_ask(self, request: Request, ask_class: EquivalenceClass) -> Iterable[Obstacle]:
        """Why `approve` would hold the ask back."""
        return ()

    def explain_app(self, app: App, now: float) -> Iterable[Obstacle]:
        """What the policy is doing for a waiting application, or why it cannot help."""
        return ()

    def violations(self) -> Iterable[str]:
        """Where its own state disagrees with the partition's."""
        return ()


P = TypeVar("P", bound=Policy)


class Policies:
    """One partition's policies, in the order of the table."""

    def __init__(
        self,
        table: Iterable[type[Policy]],
        state: PartitionState,
        backlog: Backlog,
        nominations: Nominations,
    ) -> None:
        self.state = state
        self.backlog = backlog
        self.nominations = nominations
        self._by_type: dict[type[Policy], Policy] = {}
        for kind in table:  # one by one, so that each can look up those before it
            self._by_type[kind] = kind(self)

        # The methods that run for each pass or ask are called only where they are overridden.
        self.with_advance = self._overriding("advance")
        self.with_before_grants = self._overriding("before_grants")
        self.with_next_wake = self._overriding("next_wake")
        self.with_goes_first = self._overriding("goes_first")
        self.with_approve = self._overriding("approve")
        self.with_on_request_added = self._overriding("on_request_added")
        self.with_on_task_succeeded = self._overriding("on_task_succeeded")
        backlog.connect(
            BacklogHooks(
                rank=[p.rank for p in self._overriding("rank")],
                class_key=[p.class_key for p in self._overriding("class_key")],
                planned_runtime=[p.planned_runtime for p in self._overriding("planned_runtime")],
                blocks=[p.blocks for p in self._overriding("blocks")],
                screen=[p.screen for p in self._overriding("screen")],
                on_ask_dequeued=[p.on_ask_dequeued for p in self._overriding("on_ask_dequeued")],
                on_class_added=[p.on_class_added for p in self._overriding("on_class_added")],
                on_class_removed=[p.on_class_removed for p in self._overriding("on_class_removed")],
                releases_unblock=any(p.releases_unblock for p in self._overriding("blocks")),
            )
        )

    def __iter__(self) -> Iterator[Policy]:
        return iter(self._by_type.values())

    def __getitem__(self, kind: type[P]) -> P:
        return cast(P, self._by_type[kind])

    def _overriding(self, method: str) -> list[Policy]:
        default = getattr(Policy, method)
        return [policy for policy in self if getattr(type(policy), method) is not default]
