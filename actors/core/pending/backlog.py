"""The waiting asks, kept in the order in which they are served.

Theory of operation
-------------------
The cost of a grant must not grow with the backlog, whether the asks are alike or all differ.

Like asks are bundled, so that one check decides for many. An application's equal asks form an
AskGroup. The groups that have the same shape and run times form an EquivalenceClass, and the
classes of a leaf that have the same quotas and fair share form an Association. Groups within a
class, classes within an association, associations within a leaf and queues within a parent are all
kept sorted (`service_order.py`). So the first ask is found by following first members down from
the root, and a grant moves one member at each level.

Unlike asks are ruled out in bulk. Every part of that tree knows the least that its asks need
(`tree.py`, `needs.py`), so a search for the first class that can start skips whole parts of it
(`search.py`).

Work is put off until it is needed. The ledger's notifications only record what has changed, and
`next_class` acts on it.

The backlog holds no rule about who goes first. The policies supply the keys, as an `Order`.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager

from raykorn.actors.core.model.ledger import UsageListener
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.ranking import Key
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.hooks import BacklogHooks
from raykorn.actors.core.pending.needs import Needs
from raykorn.actors.core.pending.records import AskGroup, EquivalenceClass, PendingApp
from raykorn.actors.core.pending.search import NO_NODE, Search
from raykorn.actors.core.pending.service_order import (
    ScopeTest,
    ServiceOrder,
    classes_in,
    replace_priority,
)
from raykorn.actors.core.pending.tree import Part
from raykorn.protocol.views import Obstacle


class Backlog(UsageListener):
    """A dict whose values are None is an ordered set, which keeps decisions repeatable."""

    def __init__(self, state: PartitionState) -> None:
        self._state = state
        state.ledger.listener = self
        self._needs = Needs()

        # What waits.
        self._apps: dict[App, PendingApp] = {}  # every application, whether it waits or not
        self._group_of: dict[Request, AskGroup] = {}  # every waiting ask
        self._classes: dict[EquivalenceClass, None] = {}  # oldest first
        self._exempt: dict[Hashable, AskGroup] = {}  # by the reason that a policy gave

        # What `next_class` has yet to act on.
        self._stale_apps: dict[PendingApp, None] = {}  # these need a new key
        self._recheck_policy_blocks = False
        self._topology_version = 0  # the last that unplaceable shapes were checked against
        self.connect(BacklogHooks())

    def connect(self, hooks: BacklogHooks) -> None:
        """Start an empty order. The policies call this, since they need the backlog to exist."""
        self._hooks = hooks
        self._order = ServiceOrder(self._state, hooks.rank)
        self._search = Search(self._state, hooks)

    # Looking things up

    def __bool__(self) -> bool:
        return bool(self._group_of)

    def __contains__(self, request: Request) -> bool:
        return request in self._group_of

    def class_of(self, request: Request) -> EquivalenceClass:
        return self._group_of[request].ask_class

    def pending_app(self, app: App) -> PendingApp:
        return self._apps[app]

    def groups_of(self, app: App) -> Collection[AskGroup]:
        return self._apps[app].groups.values()

    def priority_of(self, queue: Queue) -> int | None:
        """The priority that the queue's parent sees, or None if nothing waits in it."""
        pending = self._order.by_queue.get(queue)
        return pending.priority if pending else None

    def highest_priority_in(self, leaf: Queue) -> int | None:
        priorities = self._order.by_queue[leaf].priorities
        return priorities[-1] if priorities else None

    @property
    def precedence(self) -> Key:
        """The smallest that any class has."""
        return self._order.root.precedence

    @property
    def round(self) -> int:
        """It grows whenever something may have come to be able to start."""
        return self._search.round

    def waiting_leaves(self) -> list[Queue]:
        return [queue for queue, pending in self._order.by_queue.items() if pending.associations]

    def classes(self) -> Collection[EquivalenceClass]:
        """Every class, oldest first."""
        return self._classes.keys()

    def requests(self) -> Iterator[Request]:
        """Every ask that the classes hold, in no particular order."""
        for ask_class in self._classes:
            for group in ask_class.groups:
                yield from group

    def all_classes(self, skip: ScopeTest | None = None) -> Iterator[EquivalenceClass]:
        """Every class in the order of service. Taking only the first few is cheap."""
        self.refresh()
        return classes_in(self._order.root, skip)

    def classes_by_leaf(self, leaves: Iterable[Queue]) -> Iterator[Iterator[EquivalenceClass]]:
        """The classes of each of these leaves, all in the order of service."""
        self.refresh()
        return map(classes_in, self._order.sorted_leaves(leaves))

    def is_first(self, ask_class: EquivalenceClass) -> bool:
        part: Part = ask_class
        while part.above and part.above.members[0] is part:
            part = part.above
        return part.above is None

    def policy_obstacle(self, ask_class: EquivalenceClass) -> Obstacle | None:
        return self._hooks.obstacle(ask_class)

    def is_blocked(self, ask_class: EquivalenceClass) -> bool:
        """Whether a quota or a policy would stop the class even if a node accepted it."""
        return bool(ask_class.blocking_quota() or self._hooks.obstacle(ask_class))

    def is_schedulable(self, ask_class: EquivalenceClass) -> bool:
        """Whether nothing is known to stop the class."""
        return self._search.could_start(ask_class)

    def waited_for(self, ask_class: EquivalenceClass) -> str:
        """What a grant says. A class that was only ever ruled out in bulk has no words yet."""
        if not ask_class.waited_for and ask_class.created_in <= self._search.last_finished:
            scopes = (ask_class.association, *ask_class.pending_queue.chain)
            ask_class.waited_for = next((s.waited_for for s in scopes if s.waited_for), NO_NODE)
        return ask_class.waited_for

    # Applications and asks come and go

    def add_app(self, app: App) -> None:
        keys = (class_key(app) for class_key in self._hooks.class_key)
        policy_keys = tuple(key for key in keys if key is not None)
        self._apps[app] = PendingApp(app, self._order.open(app.queue), policy_keys)

    def remove_app(self, app: App) -> None:
        """Its asks have been removed, and so has its queue if that goes with it."""
        self._stale_apps.pop(self._apps.pop(app), None)
        self._order.forget_if_removed(app.queue)

    def add(self, request: Request) -> None:
        """An atomic gang is added by its first member."""
        owner, gang = self._apps[request.app], request.pending_gang
        shape = gang.shape if gang else request.shape
        key = (shape, request.may_preempt, request.max_runtime)
        if (group := owner.groups.get(key)) is None:
            ask_class = self._class_for(owner, shape, request.max_runtime)
            group = owner.groups[key] = AskGroup(key, owner, ask_class)
        self._group_of[request] = group
        self._count_pending(owner, shape.total_size)
        if group.add(request) and not self._count_priority(owner, None, request.priority):
            self._rank_group(group)

    def put_back(self, request: Request) -> None:
        """Add an ask that had been taken from the front of its group, to the front again."""
        self.add(request)
        group = self._group_of[request]
        group.move_to_front(request)
        self._rank_group(group)

    def remove(self, request: Request) -> None:
        """The ask waits here no longer. Does nothing if it did not."""
        if (group := self._group_of.pop(request, None)) is None:
            return
        owner = group.owner
        self._count_pending(owner, -group.ask_class.shape.total_size)
        was_last_of_priority = group.remove(request)
        if not group.priorities:
            del owner.groups[group.key]
            self._leave_class(group)
        # The age of a group's first ask only orders it among its own application's groups.
        elif was_last_of_priority or len(owner.groups) > 1:
            self._rank_group(group)
        if was_last_of_priority:
            self._count_priority(owner, request.priority, None)
        for on_ask_dequeued in self._hooks.on_ask_dequeued:
            on_ask_dequeued(request)

    @contextmanager
    def rebuilding(self) -> Iterator[None]:
        """Empty the order while queues and accounts change. The groups stay, and are put back."""
        for ask_class in self._classes:
            for on_class_removed in self._hooks.on_class_removed:
                on_class_removed(ask_class)
        yield
        for ask_class in self._classes:
            ask_class.above = None
        old_apps, self._apps, self._classes, self._stale_apps = self._apps, {}, {}, {}
        self.connect(self._hooks)
        for app, old in old_apps.items():
            self.add_app(app)
            owner = self._apps[app]
            owner.groups, owner.priorities = old.groups, old.priorities
            for group in owner.groups.values():
                group.owner, shape = owner, group.ask_class.shape
                self._join_class(group, self._class_for(owner, shape, group.ask_class.max_runtime))
                self._count_pending(owner, shape.total_size * group.count())
            self._count_priority(owner, None, None)

    # Notifications from the ledger

    def usage_changed(self, app: App) -> None:
        owner, order = self._apps[app], self._order
        order.stale_queues |= owner.pending_queue.below_root
        if owner.pending_queue.order.follows_usage:
            self._stale_apps[owner] = None
        for key in owner.policy_keys:
            self.rank_key_again(key)

    def running_changed(self, app: App) -> None:
        """`maxapplications` blocks only applications that do not run yet, so it changes class."""
        self._reclassify(self._apps[app])
        self.search_again(app.limits)

    def node_freed(self, node: Node) -> None:
        search = self._search
        search.round += 1
        if search.unplaceable:
            search.unplaceable.clear()

    def quotas_freed(self, quotas: tuple[Quota, ...]) -> None:
        search = self._search
        search.round += 1
        if search.parked_on:
            self.search_again(quotas)
        if search.blocked_by_policy and self._hooks.releases_unblock:
            self._recheck_policy_blocks = True

    # Notifications from the policies and the partition

    def rank_again(self, app: App) -> None:
        """Something that the application's key depends on has changed."""
        self.usage_changed(app)
        self._stale_apps[self._apps[app]] = None

    def planned_runtime_changed(self, app: App) -> None:
        if (owner := self._apps[app]).groups:
            self._reclassify(owner)
            self.rank_again(app)
            self.search_again(app.limits)

    def rank_key_again(self, policy_key: Hashable) -> None:
        """Something has changed about the associations that have this `Policy.class_key`."""
        if associations := self._order.by_policy_key.get(policy_key):
            self._order.stale_associations |= associations

    def rank_queue_again(self, queue: Queue) -> None:
        if pending := self._order.by_queue.get(queue):
            self._order.stale_queues[pending] = None

    def capacity_changed(self) -> None:
        self._order.capacity_changed()

    def recheck_policy_blocks(self) -> None:
        """Requeue the classes that no policy blocks any more."""
        self._recheck_policy_blocks = True

    def search_again(self, quotas: Iterable[Quota] = ()) -> None:
        """A policy may now approve what it refused: on any node, or within these quotas."""
        search = self._search
        search.round += 1
        for quota in quotas:
            for scope in list(search.parked_on.get(quota, ())):
                if scope.is_parked:
                    search.unpark(scope)

    def exempt(self, request: Request, reason: Hashable) -> None:
        """Let no screen rule out the ask's class, until `end_exemption` with the same reason."""
        group = self._exempt[reason] = self._group_of[request]
        group.exemptions += 1
        self._count_exemptions(group.ask_class, +1)

    def end_exemption(self, reason: Hashable) -> None:
        group = self._exempt.pop(reason)
        group.exemptions -= 1
        if group.priorities:
            self._count_exemptions(group.ask_class, -1)

    # Serving

    def next_class(self) -> EquivalenceClass | None:
        """The first class in order that nothing is known to stop."""
        search, root = self._search, self._order.root
        if self._recheck_policy_blocks:
            self._recheck_policy_blocks = False
            search.unpark_policy_blocks()
        if self._topology_version != self._state.nodes.topology.version:
            self._retry_pod_affinity()
        if not root.members:
            return None
        if self._stale_apps:
            self._rank_stale_apps()
        self._order.refresh()
        if root.failed_in == search.round or root.is_parked:
            search.last_finished = search.round
            return None
        return search.head(root) or search.first(root)

    def mark_unplaceable(self, ask_class: EquivalenceClass) -> None:
        """No node accepts the class. One failed search rules out its shape in every queue."""
        self._search.unplaceable.add(ask_class.shape)
        self._search.fail(ask_class, ask_class.shape, NO_NODE)

    def hold_back(self, ask_class: EquivalenceClass, blocker: object, waited_for: str) -> None:
        """Skip a class that fits, until something is freed or a policy calls `search_again`."""
        self._search.fail(ask_class, blocker, waited_for)

    def refresh(self) -> None:
        """Compute the keys that are out of date, from the applications up to the root."""
        if self._stale_apps:
            self._rank_stale_apps()
        self._order.refresh()

    def _rank_stale_apps(self) -> None:
        for owner in self._stale_apps:
            self._rank_app(owner)
        self._stale_apps.clear()

    def _retry_pod_affinity(self) -> None:
        search = self._search
        self._topology_version = self._state.nodes.topology.version
        if affected := {shape for shape in search.unplaceable if shape.has_pod_affinity}:
            search.unplaceable -= affected
            search.round += 1

    # Groups and classes

    def _class_for(self, owner: PendingApp, shape: Shape, max_runtime: float) -> EquivalenceClass:
        app, association = owner.app, self._order.association_of(owner)
        planned = max_runtime
        for planned_runtime in self._hooks.planned_runtime:
            planned = planned_runtime(app, planned)
        key = (shape, app.has_max_apps and not app.counts_as_running, planned, max_runtime)
        if (ask_class := association.classes.get(key)) is None:
            self._search.round += 1
            ask_class = EquivalenceClass(association, key, self._search.round)
            ask_class.minima = self._needs.of(*key, is_exempt=False)
            association.classes[key] = ask_class
            self._classes[ask_class] = None
            for on_class_added in self._hooks.on_class_added:
                on_class_added(ask_class)
        return ask_class

    def _reclassify(self, owner: PendingApp) -> None:
        for group in owner.groups.values():
            old = group.ask_class
            if (new := self._class_for(owner, old.shape, old.max_runtime)) is not old:
                self._join_class(group, new)
                self._rank_group(group)
                self._leave_class(group, old)

    def _join_class(self, group: AskGroup, ask_class: EquivalenceClass) -> None:
        group.ask_class = ask_class
        if group.exemptions:
            self._count_exemptions(ask_class, group.exemptions)

    def _leave_class(self, group: AskGroup, old: EquivalenceClass | None = None) -> None:
        """A class ends with its last group."""
        ask_class = old or group.ask_class
        ask_class.groups.discard(group)
        if ask_class.groups.entries:
            if group.exemptions:
                self._count_exemptions(ask_class, -group.exemptions)
            self._rank_class(ask_class)
            return
        del ask_class.association.classes[ask_class.class_key], self._classes[ask_class]
        ask_class.first_entry = ()  # it would keep a cycle, for the garbage collector to find
        self._order.remove(ask_class)
        self._search.forget(ask_class)
        for on_class_removed in self._hooks.on_class_removed:
            on_class_removed(ask_class)

    def _count_exemptions(self, ask_class: EquivalenceClass, change: int) -> None:
        ask_class.exemptions += change
        ask_class.minima = self._needs.of(*ask_class.class_key, is_exempt=ask_class.exemptions > 0)
        if ask_class.above:
            ask_class.above.is_loose = True
            self._search.reopen(ask_class)

    # Keys

    def _rank_app(self, owner: PendingApp) -> None:
        owner.rank = owner.pending_queue.order.rank_app(owner)
        for group in owner.groups.values():
            self._rank_group(group)

    def _rank_group(self, group: AskGroup) -> None:
        first = group.first()
        group.ask_class.groups.put(group, (*group.owner.rank, -first.priority, first.serial))
        self._rank_class(group.ask_class)

    def _rank_class(self, ask_class: EquivalenceClass) -> None:
        if (entry := ask_class.groups.entries[0]) is ask_class.first_entry:
            return
        ask_class.first_entry, old, new = entry, ask_class.priority, -entry[-3]
        if new != old:
            ask_class.priority = new
            if precedence := ask_class.pending_queue.order.precedence:
                ask_class.set_precedence(precedence(ask_class.leaf, new))
        self._order.put(ask_class, entry[:-1])
        if old is None or new > old:  # it may outrank what it was held back for
            self._search.reopen(ask_class)

    def _count_pending(self, owner: PendingApp, change: int) -> None:
        leaf = owner.pending_queue
        self._order.stale_queues |= (below_root := leaf.below_root)
        for pending in below_root:
            pending.pending_size += change
        if leaf.order.follows_asks:
            self._stale_apps[owner] = None
            self._search.round += 1  # the order decides who may pass whom

    def _count_priority(self, owner: PendingApp, old: int | None, new: int | None) -> bool:
        """An application shows the priority of its highest ask. Returns whether that changed."""
        shown, highest = owner.priority, replace_priority(owner.priorities, old, new)
        if shown == highest:
            return False
        owner.priority = highest
        self._order.update_priority(owner.pending_queue, shown, highest)
        if owner.groups:
            self._rank_app(owner)
        return True
