"""Finds the first class in the order of service that may be able to start.

Theory of operation
-------------------
Mostly that is the very first class, which is tried with no test at all. If it cannot start, the
search goes down the tree from its root. It enters a part only if one of the part's minima could
start: within the quotas that bound all of the part, on nodes that have room, and past the policies'
screens. So one test rules out any number of asks, however much they differ. The class that the
search returns may still fail, since its minima say nothing of racks or pod affinity.

Searches come in rounds. A round ends when anything happens that could let more start, such as a
release. Within one, capacity only shrinks, so a part that has failed is marked and is not tested
again. A new round costs nothing, since the old marks no longer match.

A queue or an association that its own quota blocks would be tested in every round. So it is
parked: it is left out of the minima above it until that quota is freed or it gets a new class.
Likewise a class that a policy blocks is parked until no policy does.
"""

from collections.abc import Iterator
from typing import Any

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.ranking import Key
from raykorn.actors.core.model.shapes import Amounts, Shape
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.hooks import BacklogHooks, LeastAsk, Screen
from raykorn.actors.core.pending.needs import Kind, Need
from raykorn.actors.core.pending.records import Association, EquivalenceClass, PendingQueue, Scope
from raykorn.actors.core.pending.room import Room
from raykorn.actors.core.pending.tree import Block, Part

NO_NODE = "capacity on a node"
WORK_PER_TEST = 5


class Search:
    def __init__(self, state: PartitionState, hooks: BacklogHooks) -> None:
        self._state = state
        self._hooks = hooks
        self._room = Room(state.nodes)
        self._screens: list[Screen] = []  # for the search in hand
        self.round = 0
        self._searched_in = -1  # the last round in which more than the head was tried
        self.last_finished = -1  # the last round in which all that could start did so
        self.unplaceable: set[Shape] = set()  # no node accepts these, until one is freed
        self.parked_on: dict[Quota, dict[Scope, None]] = {}  # no set is empty
        self.blocked_by_policy: dict[EquivalenceClass, None] = {}

    # Searching

    def head(self, root: PendingQueue) -> EquivalenceClass | None:
        """The very first class, unless something is known to stop it."""
        part: Any = root
        if self._searched_in == self.round or self.parked_on:
            while part.members and part.failed_in != self.round and not part.is_parked:
                part = part.members[0]
        else:  # no branch is marked or parked
            while members := part.members:
                part = members[0]
        if part.failed_in == self.round or part.is_parked or not self._may_be_tried(part):
            return None
        ask_class: EquivalenceClass = part
        return ask_class

    def first(self, root: PendingQueue) -> EquivalenceClass | None:
        self._searched_in = self.round
        self._screens = [screen for make in self._hooks.screen if (screen := make())]
        found = self._first_in(root) if self._is_worth_entering(root, root) else None
        if found is None:
            self.last_finished = self.round
        return found

    def could_start(self, ask_class: EquivalenceClass) -> bool:
        """Whether nothing is known to stop the class, leaving screens aside."""
        if ask_class.failed_in == self.round or ask_class.shape in self.unplaceable:
            return False
        return not (ask_class.blocking_quota() or self._hooks.obstacle(ask_class))

    def fail(self, ask_class: EquivalenceClass, blocker: object, waited_for: str) -> None:
        """The class cannot start in this round."""
        ask_class.failed_in = self.round
        if ask_class.blocker is not blocker:
            ask_class.blocker, ask_class.waited_for = blocker, waited_for
            ask_class.is_explained = False

    def _first_in(self, pending: PendingQueue) -> EquivalenceClass | None:
        if pending.queue.leaf:
            return self._first_in_leaf(pending)
        for child in self._worth_entering(pending, pending):
            if found := self._first_in(child):
                return found
        return None

    def _first_in_leaf(self, leaf: PendingQueue) -> EquivalenceClass | None:
        """An association's key is that of its first class, so a later one may hold a better."""
        best: EquivalenceClass | None = None
        best_key: list[Key] = []  # empty until there is a best
        for association in self._worth_entering(leaf, leaf, best_key):
            for ask_class in self._worth_entering(association, association, best_key):
                if self._may_be_tried(ask_class):
                    best, best_key[:] = ask_class, [ask_class.rank()]
                    break
        return best

    def _worth_entering(
        self, block: Block, scope: Scope, before: list[Key] | None = None
    ) -> Iterator[Any]:
        """The members of a branch that pass the test, in order, up to the key in `before`."""
        round, has_failed = self.round, True
        for index, part in enumerate(block.members):
            if part.failed_in == round or part.is_parked:
                continue
            if before and (index or not block.height):  # a first block's key may be out of date
                key = block.keys[index]
                if before[0] < (scope.rank(key) if isinstance(scope, Association) else key):
                    return
            if self._is_worth_entering(part, part if isinstance(part, Scope) else scope):
                if block.height:
                    yield from self._worth_entering(part, scope, before)
                else:
                    yield part
            has_failed &= part.failed_in == round or part.is_parked
        if has_failed:
            block.failed_in = round
            if block.is_loose:
                block.tighten()

    def _may_be_tried(self, ask_class: EquivalenceClass) -> bool:
        if quota := ask_class.blocking_quota():
            self.fail(ask_class, quota, quota.title)
        elif self._hooks.blocks and (obstacle := self._hooks.obstacle(ask_class)):
            self.fail(ask_class, self.blocked_by_policy, obstacle.text)
            self.blocked_by_policy[ask_class] = None
            _park(ask_class)
        elif ask_class.shape in self.unplaceable:
            self.fail(ask_class, ask_class.shape, NO_NODE)
        else:
            return True
        return False

    # The test

    def _is_worth_entering(self, part: Part, scope: Scope) -> bool:
        for kind, needs in part.minima.items():
            for need in needs:
                if self._could_start(kind, need, part.precedence, scope):
                    return True
        part.failed_in = self.round
        if part is scope and scope.own_limits:
            self._park_if_over_quota(scope)
        return False

    def _could_start(self, kind: Kind, need: Need, precedence: Key, scope: Scope) -> bool:
        self._state.work += WORK_PER_TEST
        member = tuple(zip(kind.names, need[1:-2], strict=True))
        if scope.limits and _blocking(scope.limits, kind, _times(member, need[0])):
            return False
        lacking, ask = need[0], None
        screens = () if kind.is_exempt else self._screens
        for node, count in self._room.nodes_for(kind, member):
            if screens and ask is None:
                ask = _least_ask(kind, need, precedence, _leaf_of(scope), scope.limits)
                if any(screen.forbids(ask) for screen in screens):
                    return False
            if not (ask and any(screen.keeps_off(ask, node) for screen in screens)):
                lacking -= count
                if lacking <= 0:
                    return True
        return False

    # Parking

    def _park_if_over_quota(self, scope: Scope) -> None:
        limits, title = scope.own_limits, scope.waited_for
        for kind, needs in scope.minima.items():
            for need in needs:
                ask = _least_ask(kind, need, scope.precedence, None, limits)
                if quota := _blocking(limits, kind, ask.amounts):
                    title = quota.title
                elif kind.is_exempt or not any(screen.forbids(ask) for screen in self._screens):
                    return
        scope.waited_for = title
        _park(scope)
        for quota in limits:
            self.parked_on.setdefault(quota, {})[scope] = None

    def unpark(self, scope: Scope) -> None:
        for quota in scope.own_limits:
            del self.parked_on[quota][scope]
            if not self.parked_on[quota]:
                del self.parked_on[quota]
        scope.is_parked = False
        if scope.members:
            self.reopen(scope)

    def reopen(self, part: Part) -> None:
        """Something in this part may now be able to start, whatever was known of it."""
        self.round += 1
        part.spread_minima()
        if self.parked_on:
            above = part.above
            while above and not above.is_parked:
                above = above.above
            if isinstance(above, Scope):
                self.unpark(above)

    def unpark_policy_blocks(self) -> None:
        for ask_class in list(self.blocked_by_policy):
            if not self._hooks.obstacle(ask_class):
                del self.blocked_by_policy[ask_class]
                ask_class.is_parked = False
                self.reopen(ask_class)

    def forget(self, ask_class: EquivalenceClass) -> None:
        """The class has left the tree, and so has each branch that it left empty."""
        self.blocked_by_policy.pop(ask_class, None)
        if self.parked_on:
            for scope in (ask_class.association, *ask_class.pending_queue.chain):
                if scope.is_parked and not scope.members:
                    self.unpark(scope)


def _park(part: Part) -> None:
    part.is_parked = True
    if part.above:
        part.above.is_loose = True


def _blocking(limits: tuple[Quota, ...], kind: Kind, amounts: Amounts) -> Quota | None:
    for quota in limits:
        if (kind.starts_app and quota.is_at_max_apps()) or not quota.has_room_for(amounts):
            return quota
    return None


def _times(member: Amounts, count: int) -> Amounts:
    return member if count == 1 else tuple((name, amount * count) for name, amount in member)


def _least_ask(
    kind: Kind, need: Need, precedence: Key, leaf: Queue | None, limits: tuple[Quota, ...]
) -> LeastAsk:
    count, *amounts, planned, max_runtime = need
    member = tuple(zip(kind.names, amounts, strict=True))
    whole = _times(member, count)
    return LeastAsk(leaf, limits, precedence, kind.starts_app, planned, max_runtime, whole, member)


def _leaf_of(scope: Scope) -> Queue | None:
    pending = scope.pending_queue if isinstance(scope, Association) else scope
    return pending.queue if isinstance(pending, PendingQueue) and pending.queue.leaf else None
