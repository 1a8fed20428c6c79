"""The waiting asks, kept in the order in which they are served.

Theory of operation
-------------------
Finding the next ask to grant must not look at the asks that cannot start. Two things see to that.

Asks are bundled, so that one check decides for many. An application's equal asks form an
AskGroup. The groups of one leaf that have the same shape, time limit and quotas form an
EquivalenceClass. Groups within a class, classes within a leaf and queues within a parent are all
kept sorted, so the next ask is found by following first elements down from the root.

A class that comes first but cannot start is parked on its blocker. It leaves the order, and costs
nothing until that blocker changes:

    parked on     because                            it returns when
    a Quota       a maximum or a limit is reached    usage under that quota has fallen enough
    its Shape     no node accepts the shape          a node that has changed accepts it
    a Waitlist    it fits, but a policy objects      the reason has gone, or its first ask changes
    PolicyBlock   a policy's `blocks` stops it       no policy does, after a release or a wake-up

Work is put off until it is needed. The ledger's notifications only record what has changed.
`next_class` then unparks what it can, and `refresh` computes the new keys, so that many changes
between two grants cost one update.

The backlog holds no rule about who goes first. The policies supply the keys, as an `Order`.
"""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from raykorn.actors.core.model.ledger import UsageListener
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.hooks import BacklogHooks
from raykorn.actors.core.pending.queue_order import QueueOrder, entitlement, tally
from raykorn.actors.core.pending.records import (
    AskGroup,
    Blocker,
    EquivalenceClass,
    PendingApp,
    PolicyBlock,
    Waitlist,
)
from raykorn.protocol.views import Obstacle

NO_NODE = "capacity on a node"
BY_POLICY = PolicyBlock()

K = TypeVar("K")


class _ShapeCounts:
    __slots__ = ("classes", "unparked")

    def __init__(self) -> None:
        self.classes = 0  # how many classes, in all queues, have the shape
        self.unparked = 0  # how many of those are not parked


class Backlog(UsageListener):
    """A dict whose values are None is an ordered set, which keeps decisions repeatable."""

    def __init__(self, state: PartitionState) -> None:
        self._state = state
        self._hooks = BacklogHooks()
        state.ledger.listener = self

        # What waits.
        self._queues = QueueOrder(state, ())
        self._apps: dict[App, PendingApp] = {}  # every application, whether it waits or not
        self._group_of: dict[Request, AskGroup] = {}  # every waiting ask
        self._shapes: dict[Shape, _ShapeCounts] = {}  # every shape that a class has
        self._by_policy_key: dict[Hashable, dict[EquivalenceClass, None]] = {}

        # What is blocked.
        self._parked: dict[Blocker, dict[EquivalenceClass, None]] = {}  # no set is empty
        self._unplaceable: dict[Shape, None] = {}  # shapes that no node accepts
        self._schedulable = 0  # how many unparked classes have some other shape
        self._waitlists: dict[Hashable, Waitlist] = {}  # by the reason that a policy gave

        # What may unpark a class at the next `next_class`.
        self._freed_nodes: dict[Node, None] = {}
        self._freed_quotas: dict[Quota, None] = {}
        self._topology_version = 0  # the last that unplaceable shapes were checked against
        self._recheck_waitlists = False  # empty those whose reason has gone
        self._clear_waitlists = False  # empty them all
        self._recheck_policy_blocks = False

        # What needs a new key at the next `refresh`.
        self._stale_apps: dict[PendingApp, None] = {}
        self._stale_policy_keys: dict[Hashable, None] = {}  # the classes that have these
        self._all_stale = True

    def connect(self, hooks: BacklogHooks) -> None:
        """Called once, before the first application. The policies need the backlog to exist."""
        self._hooks = hooks
        self._queues = QueueOrder(self._state, hooks.rank)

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
        pending = self._queues.by_queue.get(queue)
        return pending.priority if pending else None

    def waiting_leaves(self) -> list[Queue]:
        return [queue for queue, pending in self._queues.by_queue.items() if pending.classes]

    def classes(self) -> Iterator[EquivalenceClass]:
        """Every class, in no particular order. Taking the first few must be cheap."""
        for pending in self._queues.by_queue.values():
            yield from pending.classes.values()

    def requests(self) -> Iterator[Request]:
        """Every ask that the classes hold, in no particular order."""
        for ask_class in self.classes():
            for group in ask_class.groups:
                yield from group

    def all_classes(self) -> Iterator[EquivalenceClass]:
        """Every class in the order of service, parked or not."""
        self.refresh()
        return self._queues.all_classes(self._queues.root)

    def policy_obstacle(self, ask_class: EquivalenceClass) -> Obstacle | None:
        """The answer of the first policy that blocks the class, if one does."""
        for blocks in self._hooks.blocks:
            if obstacle := blocks(ask_class):
                return obstacle
        return None

    def is_blocked(self, ask_class: EquivalenceClass) -> bool:
        """Whether a quota or a policy would stop the class even if a node accepted it."""
        return bool(ask_class.blocking_quota() or self.policy_obstacle(ask_class))

    def is_schedulable(self, ask_class: EquivalenceClass) -> bool:
        """Whether nothing is known to stop the class."""
        known_to_wait = ask_class.parked_on or ask_class.shape in self._unplaceable
        return not (known_to_wait or self.is_blocked(ask_class))

    def has_parked_on(self, quota: Quota) -> bool:
        return quota in self._parked

    def is_halted(self, ask_class: EquivalenceClass) -> bool:
        return ask_class.pending_queue in self._queues.halted

    # Applications and asks come and go

    def add_app(self, app: App) -> None:
        keys = (class_key(app) for class_key in self._hooks.class_key)
        policy_keys = tuple(key for key in keys if key is not None)
        self._apps[app] = PendingApp(app, self._queues.open(app.queue), policy_keys)

    def remove_app(self, app: App) -> None:
        """Its asks have been removed, and so has its queue if that goes with it."""
        self._stale_apps.pop(self._apps.pop(app), None)
        self._queues.forget_if_removed(app.queue)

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
        if group.add(request):
            self._count_priority(owner, request.priority, +1)
            self._rank_group(group)
            if owner.pending_queue in self._queues.halted:  # this ask may outrank the cause
                self._clear_waitlists = True

    def put_back(self, request: Request) -> None:
        """Add an ask that had been taken from the front of its group, to the front again."""
        self.add(request)
        group = self._group_of[request]
        group.move_to_front(request)
        self._rank_group(group)

    def remove(self, request: Request) -> None:
        """The ask waits here no longer. Does nothing if it did not."""
        if request in self._group_of:
            self._take_out(request)
            for on_ask_dequeued in self._hooks.on_ask_dequeued:
                on_ask_dequeued(request)

    @contextmanager
    def rebuilding(self) -> Iterator[None]:
        """Empty the backlog while queues and accounts change, and then put everything back."""
        waiting = [request for request in self._state.requests.values() if request in self]
        for request in waiting:
            self._take_out(request)
        self._apps.clear()
        self._stale_apps.clear()
        yield
        self._queues = QueueOrder(self._state, self._hooks.rank)
        for app in self._state.apps.values():
            self.add_app(app)
        for request in waiting:
            self.add(request)
        self.rank_all_again()

    # Notifications from the ledger

    def usage_changed(self, app: App) -> None:
        owner = self._apps[app]
        self._queues.stale[owner.pending_queue] = None
        if owner.pending_queue.order.follows_usage:
            self._stale_apps[owner] = None
        for key in owner.policy_keys:
            self._stale_policy_keys[key] = None

    def running_changed(self, app: App) -> None:
        """`maxapplications` blocks only applications that do not run yet, so it changes class."""
        owner = self._apps[app]
        for group in owner.groups.values():
            old = group.ask_class
            if (new := self._class_for(owner, old.shape, old.max_runtime)) is not old:
                self._leave_class(group)
                group.ask_class = new
                self._rank_group(group)

    def node_freed(self, node: Node) -> None:
        self._recheck_waitlists = True
        if self._unplaceable:
            self._freed_nodes[node] = None

    def quotas_freed(self, quotas: tuple[Quota, ...]) -> None:
        if parked := self._parked:
            for quota in quotas:
                if quota in parked:
                    self._freed_quotas[quota] = None
            if BY_POLICY in parked:
                self._recheck_policy_blocks = True

    # Notifications from the policies and the partition

    def rank_again(self, app: App) -> None:
        """Something that the application's key depends on has changed."""
        self.usage_changed(app)
        self._stale_apps[self._apps[app]] = None

    def rank_all_again(self) -> None:
        """Something that any key may depend on has changed, such as the cluster's capacity."""
        self._all_stale = True

    def recheck_policy_blocks(self) -> None:
        """Requeue the classes that no policy blocks any more."""
        self._recheck_policy_blocks = True

    def recheck_waitlists(self) -> None:
        """Requeue the waitlisted classes whose conflict has cleared."""
        self._recheck_waitlists = True

    def clear_waitlists(self) -> None:
        """Requeue every waitlisted class, so that each is judged afresh."""
        self._clear_waitlists = True

    # Serving

    def next_class(self) -> EquivalenceClass | None:
        """The first class in order that nothing is known to block. Those before it are parked."""
        self._unpark_unblocked()
        if self._waitlists:  # ranking a waitlisted class again also unparks it
            self.refresh()
        while self._schedulable:
            self.refresh()
            pending = self._queues.root
            if not pending.ready.entries:
                return None
            while not pending.queue.leaf:
                pending = pending.ready.entries[0][-1]
            ask_class: EquivalenceClass = pending.ready.entries[0][-1]
            if ask_class.shape in self._unplaceable:
                self._park(ask_class, ask_class.shape, NO_NODE)
            elif quota := ask_class.blocking_quota():
                self._park(ask_class, quota, quota.title)
            elif self._hooks.blocks and (obstacle := self.policy_obstacle(ask_class)):
                self._park(ask_class, BY_POLICY, obstacle.text)
            else:
                return ask_class
        return None

    def mark_unplaceable(self, ask_class: EquivalenceClass) -> None:
        """No node accepts the class. One failed search rules out its shape in every queue."""
        shape = ask_class.shape
        self._unplaceable[shape] = None
        self._schedulable -= self._shapes[shape].unparked
        if ask_class.explained is not shape:
            ask_class.waited_for, ask_class.explained = NO_NODE, None

    def waitlist(
        self,
        ask_class: EquivalenceClass,
        reason: Hashable,
        is_clear: Callable[[], bool],
        waited_for: str,
    ) -> None:
        """Park a class that fits. Those with an equal reason share one call of `is_clear`."""
        self._park(ask_class, self._waitlists.setdefault(reason, Waitlist(is_clear)), waited_for)

    def has_waitlist(self, reason: Hashable) -> bool:
        return reason in self._waitlists

    def halt_leaf(self, ask_class: EquivalenceClass) -> None:
        """Skip the whole leaf of a class that was just waitlisted, until waitlists are checked."""
        self._queues.halted[ask_class.pending_queue] = None

    def refresh(self) -> None:
        """Compute the keys that are out of date, from the applications up to the root."""
        if self._all_stale:
            self._all_stale = False
            for queue, pending in self._queues.by_queue.items():
                pending.entitlement = entitlement(queue, self._state.nodes.capacity)
            for app in self._apps:
                self.usage_changed(app)
        if self._stale_apps:
            for owner in self._stale_apps:
                self._rank_app(owner)
            self._stale_apps.clear()
        if self._stale_policy_keys:
            for key in self._stale_policy_keys:
                for ask_class in self._by_policy_key.get(key, ()):
                    self._rank_class(ask_class)
            self._stale_policy_keys.clear()
        if self._queues.stale:
            self._queues.refresh()

    # Groups and classes

    def _take_out(self, request: Request) -> None:
        group = self._group_of.pop(request)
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
            self._count_priority(owner, request.priority, -1)

    def _class_for(self, owner: PendingApp, shape: Shape, max_runtime: float) -> EquivalenceClass:
        app, leaf = owner.app, owner.pending_queue
        starts_app = app.has_max_apps and not app.counts_as_running
        key = (shape, app.limits, starts_app, max_runtime, owner.policy_keys)
        if (ask_class := leaf.classes.get(key)) is not None:
            return ask_class
        if not leaf.classes:
            for pending in leaf.chain:
                pending.entitlement = entitlement(pending.queue, self._state.nodes.capacity)
        ask_class = leaf.classes[key] = EquivalenceClass(leaf, key)
        for policy_key in owner.policy_keys:
            self._by_policy_key.setdefault(policy_key, {})[ask_class] = None
        if shape not in self._shapes:
            self._shapes[shape] = _ShapeCounts()
        self._shapes[shape].classes += 1
        self._count_unparked(shape, +1)
        for on_class_added in self._hooks.on_class_added:
            on_class_added(ask_class)
        return ask_class

    def _leave_class(self, group: AskGroup) -> None:
        """A class ends with its last group."""
        ask_class, shape = group.ask_class, group.ask_class.shape
        ask_class.groups.discard(group)
        if ask_class.groups.entries:
            self._class_changed(ask_class)
            return
        del ask_class.pending_queue.classes[ask_class.key]
        for policy_key in ask_class.policy_keys:
            _discard(self._by_policy_key, policy_key, ask_class)
        if ask_class.parked_on:
            _discard(self._parked, ask_class.parked_on, ask_class)
        else:
            self._leave_order(ask_class)
        counts = self._shapes[shape]
        counts.classes -= 1
        if not counts.classes:
            del self._shapes[shape]
            self._unplaceable.pop(shape, None)
        for on_class_removed in self._hooks.on_class_removed:
            on_class_removed(ask_class)

    # Parking

    def _park(self, ask_class: EquivalenceClass, blocker: Blocker, waited_for: str) -> None:
        self._leave_order(ask_class)
        ask_class.parked_on = blocker
        if ask_class.explained is not blocker:
            ask_class.waited_for, ask_class.explained = waited_for, None
        self._parked.setdefault(blocker, {})[ask_class] = None

    def _unpark(self, ask_class: EquivalenceClass) -> None:
        assert ask_class.parked_on
        _discard(self._parked, ask_class.parked_on, ask_class)
        ask_class.parked_on = None
        self._count_unparked(ask_class.shape, +1)
        self._rank_class(ask_class)

    def _parked_on(self, blocker: Blocker) -> list[EquivalenceClass]:
        return list(self._parked.get(blocker, ()))

    def _leave_order(self, ask_class: EquivalenceClass) -> None:
        ask_class.pending_queue.ready.discard(ask_class)
        self._count_unparked(ask_class.shape, -1)
        self._queues.stale[ask_class.pending_queue] = None

    def _count_unparked(self, shape: Shape, change: int) -> None:
        self._shapes[shape].unparked += change
        if shape not in self._unplaceable:
            self._schedulable += change

    def _unpark_unblocked(self) -> None:
        """Look at each blocker that has changed, and at no other."""
        nodes = self._state.nodes
        if self._clear_waitlists or self._recheck_waitlists:
            self._unpark_waitlists()
        if freed := self._freed_nodes:
            for shape in list(self._unplaceable):
                members = shape.distinct_members()
                if any(nodes.accepts(node, member) for node in freed for member in members):
                    self._unpark_shape(shape)
            freed.clear()
        if self._topology_version != nodes.topology.version:
            self._topology_version = nodes.topology.version
            for shape in [shape for shape in self._unplaceable if shape.has_pod_affinity]:
                self._unpark_shape(shape)
        if self._freed_quotas:
            for quota in self._freed_quotas:
                for ask_class in self._parked_on(quota):
                    if not quota.blocks(ask_class.shape, ask_class.starts_app):
                        self._unpark(ask_class)
            self._freed_quotas.clear()
        if self._recheck_policy_blocks:
            self._recheck_policy_blocks = False
            for ask_class in self._parked_on(BY_POLICY):
                if not self.policy_obstacle(ask_class):
                    self._unpark(ask_class)

    def _unpark_shape(self, shape: Shape) -> None:
        del self._unplaceable[shape]
        self._schedulable += self._shapes[shape].unparked
        for ask_class in self._parked_on(shape):
            self._unpark(ask_class)

    def _unpark_waitlists(self) -> None:
        self._queues.stale |= self._queues.halted
        self._queues.halted.clear()
        for reason, waitlist in list(self._waitlists.items()):
            if self._clear_waitlists or waitlist not in self._parked or waitlist.is_clear():
                del self._waitlists[reason]
                for ask_class in self._parked_on(waitlist):
                    self._unpark(ask_class)
        self._clear_waitlists = self._recheck_waitlists = False

    # Keys

    def _rank_app(self, owner: PendingApp) -> None:
        owner.rank = owner.pending_queue.order.rank_app(owner)
        for group in owner.groups.values():
            self._rank_group(group)

    def _rank_group(self, group: AskGroup) -> None:
        first = group.first()
        group.ask_class.groups.put(group, (*group.owner.rank, -first.priority, first.serial))
        self._class_changed(group.ask_class)

    def _class_changed(self, ask_class: EquivalenceClass) -> None:
        if ask_class.parked_on is None:
            self._rank_class(ask_class)
        elif isinstance(ask_class.parked_on, Waitlist):
            self._unpark(ask_class)  # its new first ask may outrank the one that it waits for

    def _rank_class(self, ask_class: EquivalenceClass) -> None:
        if ask_class.parked_on is None:
            leaf = ask_class.pending_queue
            if ask_class not in leaf.ready.entry_of:
                self._queues.stale[leaf] = None
            leaf.ready.put(ask_class, ask_class.rank())

    def _count_pending(self, owner: PendingApp, change: int) -> None:
        leaf = owner.pending_queue
        self._queues.stale[leaf] = None
        if leaf.order.follows_asks:
            self._stale_apps[owner] = None
            self._clear_waitlists = True  # the order decides who may pass whom
        for pending in leaf.chain:
            pending.pending_size += change

    def _count_priority(self, owner: PendingApp, priority: int, change: int) -> None:
        """An application shows the priority of its highest waiting ask."""
        tally(owner.priority_counts, priority, change)
        old, new = owner.priority, max(owner.priority_counts, default=None)
        if old != new:
            owner.priority = new
            self._rank_app(owner)
            self._queues.update_priority(owner.pending_queue, old, new)


def _discard(
    sets: dict[K, dict[EquivalenceClass, None]], key: K, ask_class: EquivalenceClass
) -> None:
    """Take the class out of the key's set, and drop that set if it is then empty."""
    del sets[key][ask_class]
    if not sets[key]:
        del sets[key]
