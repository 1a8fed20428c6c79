"""Orders and tracks one actor's placement groups: the shim's, or the placeholder manager's.

Ray creates only about 130 groups a second. So orders wait here, and a bounded number are with Ray
at once. One that is withdrawn while it waits is never sent. An order's deadline runs from when it
was sent, so that a long queue makes none miss it, and doubles with each miss.
"""

from collections import Counter
from dataclasses import dataclass

from raykorn.actors.runtime.timers import Timers, earliest
from raykorn.protocol.backend import (
    Command,
    CreatePlacementGroup,
    ListPlacementGroups,
    PlacementGroupsListed,
    RemovePlacementGroup,
)
from raykorn.protocol.resources import GPU, show
from raykorn.protocol.units import show_duration

MAX_IN_FLIGHT = 64
IN_FLIGHT_FOR = 5.0  # an order that is older probably waits for capacity, and holds up no other
FIRST_TIMEOUT = 10.0
LONGEST_TIMEOUT = 320.0
RECONCILE_EVERY = 30.0  # how often the backend's groups are listed, to find orphans and losses


@dataclass(eq=False)
class Order:
    command: CreatePlacementGroup
    timeout: float = 0.0  # of its latest try
    misses: int = 0  # how many of its deadlines have passed

    @property
    def kind(self) -> tuple[str, bool]:
        """Orders of one kind are slow for the same reasons. One for a GPU also needs a probe."""
        return self.command.node, GPU in self.command.resources

    def describe_miss(self, what: str = "") -> str:
        command = self.command
        nodes = [command.node, *command.more_nodes]
        what = what or show(command.resources)
        if len(nodes) > 1:
            what = f"{len(nodes)} bundles of {what}"
        where = f"node {nodes[0]}" if len(set(nodes)) == 1 else f"{len(set(nodes))} nodes"
        return f"Ray did not reserve {what} on {where} within {show_duration(self.timeout)}"


class PlacementGroups:
    """The groups that an actor wants to exist. It removes the others that it finds.

    Ids only grow, and a group that has been given up is never wanted again. So a group is an orphan
    if it is not wanted and its id is at most `last_id`. An incarnation that has been replaced has a
    lower `last_id` than its successor's new groups, and so cannot mistake them for orphans.
    """

    def __init__(self, commands: list[Command], last_id: int) -> None:
        self._commands = commands  # for the backend, gathered for the next turn
        self.last_id = last_id  # the highest placement group id that this incarnation knows of
        self.wanted: dict[int, bool] = {}  # by id: whether the backend has reported it ready
        self.deadlines: Timers[int] = Timers()  # of the orders that have been sent
        self._orders: dict[int, Order] = {}  # by id, until the group is ready
        self._unsent: dict[int, None] = {}  # an ordered set of ids
        self._in_flight: Timers[int] = Timers()  # until when each counts against MAX_IN_FLIGHT
        self._misses: Counter[tuple[str, bool]] = Counter()  # in a row, by `Order.kind`
        self._reconcile_at = 0.0  # when to list the backend's groups next

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def is_busy(self) -> bool:
        """Whether a new order would have to wait."""
        return self.in_flight + len(self._unsent) >= MAX_IN_FLIGHT

    def create(self, command: CreatePlacementGroup, misses: int = 0) -> None:
        """`misses` are those of an order that this one replaces."""
        self.adopt(command.id, ready=False)
        self._orders[command.id] = Order(command, misses=misses)
        self._unsent[command.id] = None

    def create_again(self, command: CreatePlacementGroup, sent_at: float, now: float) -> None:
        """Take over an earlier incarnation's order, whose deadline still stands."""
        self.adopt(command.id, ready=False)
        order = self._orders[command.id] = Order(command)
        if self._set_deadline(order, sent_at) > now:
            self._commands.append(command)

    def retry(self, order: Order, now: float) -> None:
        """Give an order that has missed its deadline a longer one. Ray keeps what it has done."""
        self._set_deadline(order, now)
        self._commands.append(order.command)

    def adopt(self, id: int, ready: bool) -> None:
        self.wanted[id] = ready
        self.last_id = max(self.last_id, id)

    def mark_ready(self, id: int) -> bool:
        """Returns False for a report that is a repeat, or is about a group that was given up."""
        if (order := self._close_order(id)) is None:
            return False
        self._misses.pop(order.kind, None)
        self.wanted[id] = True
        return True

    def remove(self, id: int) -> None:
        if id not in self._unsent:
            self._commands.append(RemovePlacementGroup(id))
        self.wanted.pop(id, None)
        self._close_order(id)

    def forget_node(self, name: str) -> None:
        for with_gpu in (False, True):
            self._misses.pop((name, with_gpu), None)

    def next_miss(self, now: float) -> Order | None:
        """An order whose deadline has passed. The caller must retry it or remove it."""
        if (id := next(self.deadlines.due(now), None)) is None:
            return None
        order = self._orders[id]
        order.misses += 1
        self._misses[order.kind] = max(self._misses[order.kind] + (order.misses == 1), order.misses)
        return order

    def expire_in_flight(self, now: float) -> None:
        for _ in self._in_flight.due(now):
            pass

    def send(self, now: float) -> None:
        """Send the orders that may go now, and a listing if one is due."""
        self.expire_in_flight(now)
        while self._unsent and self.in_flight < MAX_IN_FLIGHT:
            order = self._orders[next(iter(self._unsent))]
            del self._unsent[order.command.id]
            self._in_flight.set(order.command.id, now + IN_FLIGHT_FOR)
            self.retry(order, now)
        if self._reconcile_at <= now:
            self._reconcile_at = now + RECONCILE_EVERY
            self._commands.append(ListPlacementGroups())

    def next_timer(self) -> float | None:
        return earliest(self._reconcile_at, self.deadlines.deadline(), self._in_flight.deadline())

    def reconcile(self, listed: PlacementGroupsListed) -> list[int]:
        """Remove the orphans. Returns the wanted groups that were ready and no longer are."""
        found = listed.placement_groups
        for id in found:
            if id <= self.last_id and id not in self.wanted:
                self.remove(id)
        lost = [id for id, was_ready in self.wanted.items() if was_ready and not found.get(id)]
        self.wanted |= dict.fromkeys(lost, False)  # so that none is reported twice
        return lost

    def _set_deadline(self, order: Order, sent_at: float) -> float:
        doublings = min(max(order.misses, self._misses[order.kind]), 10)
        # A node probes the bundles of a Ray program one after another, so many get more time.
        order.timeout = min(FIRST_TIMEOUT * 2**doublings, LONGEST_TIMEOUT)
        order.timeout += 0.05 * len(order.command.more_nodes)
        self.deadlines.set(order.command.id, sent_at + order.timeout)
        return sent_at + order.timeout

    def _close_order(self, id: int) -> Order | None:
        self._unsent.pop(id, None)
        self._in_flight.cancel(id)
        self.deadlines.cancel(id)
        return self._orders.pop(id, None)
