"""The waiting lines, kept in the order in which policy serves them.

A blocked line is parked on its obstacle, out of the order, and costs nothing until that gives way.
"""

from collections.abc import Callable, Hashable, Iterator

from raykorn.actors.core.lines import Blocker, Gate, Lane, Line
from raykorn.actors.core.model.nodes import Node, NodeIndex
from raykorn.actors.core.model.queues import Queue, QueueTree
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.policies.fair_share import Trail
from raykorn.actors.core.policies.ordering import APP_ORDERS, queues_fair
from raykorn.actors.core.shapes import Shape

NO_ROOM = "room on a node"


class Backlog:
    def __init__(self, tree: QueueTree, nodes: NodeIndex) -> None:
        self._tree = tree
        self._nodes = nodes
        self._full: dict[Shape, None] = {}  # shapes that no node accepts
        self._hopeful = 0  # ready lines of the other shapes
        self._backfilling = 0  # lines of the leaves that book ahead
        self._gates: dict[Hashable, Gate] = {}  # by the reason that they hold lines back for
        self.halted: dict[Queue, None] = {}  # leaves that a strict booking holds back whole

        # What changed since the order was last used. Dicts, for a repeatable order.
        self._roomier_nodes: dict[Node, None] = {}
        self._roomier_quotas: dict[Quota, None] = {}
        self._stale_apps: dict[App, None] = {}
        self._stale_leaves: dict[Queue, None] = {}
        self._stale_users: dict[Trail, None] = {}
        self._gates_open = self._gates_to_try = False
        self._stale_shares = True
        self._topology_seen = 0

    def __bool__(self) -> bool:
        return self._tree.root.priority is not None

    # Asks come and go

    def add(self, request: Request, shape: Shape) -> None:
        """`shape` is the request's own, or that of the gang it stands for."""
        app = request.app
        if (lane := app.lanes.get(key := (shape, request.may_preempt, request.limit))) is None:
            lane = app.lanes[key] = Lane(key, app, self._line_for(app, shape, request.limit))
        request.lane = lane
        self._count_pending(app, shape.heft)
        if lane.add(request):
            self._count_priority(app, request.priority, +1)
            self._rank_lane(lane)
            self._gates_open |= app.queue in self.halted

    def remove(self, request: Request) -> None:
        if (lane := request.lane) is None:
            return
        request.lane = None
        self._count_pending(lane.app, -lane.line.shape.heft)
        was_alone = lane.remove(request)
        if not lane.priorities:
            del lane.app.lanes[lane.key]
            self._leave_line(lane)
        elif was_alone or len(lane.app.lanes) > 1:  # its first ask only ranks it among its own
            self._rank_lane(lane)
        if was_alone:
            self._count_priority(lane.app, request.priority, -1)

    # The world changes

    def usage_changed(self, app: App) -> None:
        self._stale_leaves[app.queue] = None
        if app.queue.order != "fifo":
            self._stale_apps[app] = None
        if app.own_trail:
            self._stale_users[app.own_trail] = None

    def open_gates(self) -> None:
        """Every line that is held back tries again."""
        self._gates_open = True

    def try_gates(self) -> None:
        """Only those do whose reason has gone."""
        self._gates_to_try = True

    def room_on(self, node: Node) -> None:
        self._gates_to_try = True
        if self._full:
            self._roomier_nodes[node] = None

    def room_in(self, quotas: tuple[Quota, ...]) -> None:
        for quota in quotas:
            if quota.parked:
                self._roomier_quotas[quota] = None

    def capacity_changed(self) -> None:
        self._stale_shares = True

    def regroup(self, app: App) -> None:
        """The application has gained or lost its slot, so other things can block it."""
        for lane in app.lanes.values():
            if (line := self._line_for(app, lane.line.shape, lane.line.limit)) is not lane.line:
                self._leave_line(lane)
                lane.line = line
                self._rank_lane(lane)

    # Serving

    def next_line(self) -> Line | None:
        """The first line in policy order that no known obstacle blocks."""
        self._wake()
        if self._gates:  # a new order can bring lines out from there
            self.refresh()
        while self._hopeful:
            self.refresh()
            if not (queue := self._tree.root).ready.entries:
                return None
            while not queue.leaf:
                queue = queue.ready.entries[0][-1]
            line: Line = queue.ready.entries[0][-1]
            if line.shape in self._full:
                self._park(line, line.shape, NO_ROOM)
            elif quota := line.blocker():
                self._park(line, quota, quota.title)
            else:
                return line
        return None

    def no_room_for(self, line: Line) -> None:
        """One failed search rules out the shape in every queue."""
        self._full[line.shape] = None
        self._hopeful -= line.shape.ready
        if line.explained is not line.shape:
            line.waited_for, line.explained = NO_ROOM, None

    def hold_back(
        self, line: Line, title: str, reason: Hashable, is_clear: Callable[[], bool]
    ) -> None:
        self._park(line, self._gates.setdefault(reason, Gate(is_clear)), title)

    def is_held(self, reason: Hashable) -> bool:
        return reason in self._gates

    def is_ready(self, line: Line) -> bool:
        return not (line.obstacle or line.shape in self._full or line.blocker())

    @property
    def backfills(self) -> bool:
        return self._backfilling > 0

    def all_lines(self, queue: Queue | None = None) -> Iterator[Line]:
        """Every line in policy order, parked or not."""
        self.refresh()
        queue = queue or self._tree.root
        yield from sorted(queue.lines.values(), key=Line.rank)
        waiting = [child for child in queue.children.values() if child.priority is not None]
        by_priority = queue.policy.by_priority
        for child in sorted(waiting, key=lambda child: queues_fair.rank(child, by_priority)):
            yield from self.all_lines(child)

    # Lines

    def _line_for(self, app: App, shape: Shape, limit: float) -> Line:
        leaf, needs_slot = app.queue, not app.has_slot and app.counts_slots
        key = (shape, app.limits, needs_slot, limit, app.own_trail)
        if (line := leaf.lines.get(key)) is None:
            if not leaf.lines:
                self._share_out(leaf.chain)
            line = leaf.lines[key] = Line(leaf, key)
            self._backfilling += leaf.policy.reservation != "node"
            if line.user:
                line.user.lines[line] = None
            shape.lines += 1
            self._count_ready(shape, +1)
        return line

    def _leave_line(self, lane: Lane) -> None:
        line = lane.line
        line.lanes.discard(lane)
        if line.lanes.entries:
            self._line_changed(line)
            return
        del line.leaf.lines[line.key]
        self._backfilling -= line.leaf.policy.reservation != "node"
        if line.user:
            del line.user.lines[line]
        if line.obstacle:
            del line.obstacle.parked[line]
        else:
            self._withdraw(line)
        line.shape.lines -= 1
        if not line.shape.lines:
            self._full.pop(line.shape, None)

    def _park(self, line: Line, obstacle: Blocker, title: str) -> None:
        self._withdraw(line)
        line.obstacle = obstacle
        if line.explained is not obstacle:
            line.waited_for, line.explained = title, None
        obstacle.parked[line] = None

    def _unpark(self, line: Line, obstacle: Blocker) -> None:
        del obstacle.parked[line]
        line.obstacle = None
        self._count_ready(line.shape, +1)
        self._rank_line(line)

    def _withdraw(self, line: Line) -> None:
        line.leaf.ready.discard(line)
        self._count_ready(line.shape, -1)
        self._stale_leaves[line.leaf] = None

    def _count_ready(self, shape: Shape, change: int) -> None:
        shape.ready += change
        if shape not in self._full:
            self._hopeful += change

    def _reconsider(self, shape: Shape) -> None:
        del self._full[shape]
        self._hopeful += shape.ready
        for line in list(shape.parked):
            self._unpark(line, shape)

    def _pass_gates(self) -> None:
        self._stale_leaves |= self.halted
        self.halted.clear()
        for reason, gate in list(self._gates.items()):
            if self._gates_open or not gate.parked or gate.is_clear():
                del self._gates[reason]
                for line in list(gate.parked):
                    self._unpark(line, gate)
        self._gates_open = self._gates_to_try = False

    def _wake(self) -> None:
        if self._gates_open or self._gates_to_try:
            self._pass_gates()
        if nodes := self._roomier_nodes:
            for shape in list(self._full):
                parts = dict.fromkeys(shape.members or (shape,))
                if any(node.accepts(part) for node in nodes for part in parts):
                    self._reconsider(shape)
            nodes.clear()
        if self._topology_seen != (version := self._nodes.topology.version):
            self._topology_seen = version
            for shape in [shape for shape in self._full if shape.choosy]:
                self._reconsider(shape)
        if quotas := self._roomier_quotas:
            for quota in quotas:
                for line in list(quota.parked):
                    if not quota.blocks(line.shape, line.needs_slot):
                        self._unpark(line, quota)
            quotas.clear()

    # Order

    def _rank_lane(self, lane: Lane) -> None:
        first = lane.first()
        lane.line.lanes.put(lane, (*lane.app.rank, -first.priority, first.serial))
        self._line_changed(lane.line)

    def _line_changed(self, line: Line) -> None:
        if isinstance(line.obstacle, Gate):  # its new first ask may outrank the holder
            self._unpark(line, line.obstacle)
        else:
            self._rank_line(line)

    def _rank_line(self, line: Line) -> None:
        if line.obstacle is None:
            if line.entry is None:
                self._stale_leaves[line.leaf] = None
            line.leaf.ready.put(line, line.rank())

    def _rank_app(self, app: App) -> None:
        leaf, urgency = app.queue, -(app.priority or 0)
        first = urgency if leaf.policy.by_priority else 0
        app.rank = (first, not app.aged, APP_ORDERS[leaf.order](app), urgency, app.serial)
        for lane in app.lanes.values():
            self._rank_lane(lane)

    def refresh(self) -> None:
        """Bring the order up to date. Many changes between two grants cost one refresh."""
        if self._stale_shares:
            self._stale_shares = False
            self._share_out(tuple(self._tree.by_path.values()))
            for leaf in self._tree.root.leaves():
                for app in leaf.members.values():
                    self.usage_changed(app)
        if self._stale_apps:
            for app in self._stale_apps:
                self._rank_app(app)
            self._stale_apps.clear()
        if self._stale_users:
            for line in (line for user in self._stale_users for line in user.lines):
                self._rank_line(line)
            self._stale_users.clear()
        for queue in self._stale_leaves:
            while parent := queue.parent:
                if not queue.ready.entries or queue in self.halted:
                    parent.ready.discard(queue)
                elif queue.entry is None or len(parent.ready.entries) > 1:
                    _rank_queue(parent, queue)
                queue = parent
        self._stale_leaves.clear()

    def _share_out(self, queues: tuple[Queue, ...]) -> None:
        for queue in queues:
            queue.fair_share = queues_fair.fair_share(queue, self._nodes.capacity)

    def _count_pending(self, app: App, change: int) -> None:
        self._stale_leaves[app.queue] = None
        if app.queue.policy.smallest_first:
            self._stale_apps[app], self._gates_open = None, True
        for queue in app.queue.chain:
            queue.pending += change

    def _count_priority(self, app: App, priority: int, change: int) -> None:
        """An application shows its highest waiting ask, and a queue its highest member."""
        _tally(app.priorities, priority, change)
        old, new = app.priority, max(app.priorities, default=None)
        if old == new:
            return
        app.priority = new
        self._rank_app(app)
        for queue in app.queue.chain:
            _tally(queue.priorities, old, -1)
            _tally(queue.priorities, new, +1)
            old, new = queue.priority, max(queue.priorities, default=None)
            if new is not None:
                new = queue.policy.priority_offset + (0 if queue.policy.priority_fence else new)
            if old == new:
                return
            queue.priority = new


def _rank_queue(parent: Queue, queue: Queue) -> None:
    """A queue that waits alone is not ranked again until it has a rival."""
    ready, by_priority = parent.ready, parent.policy.by_priority
    if len(ready.entries) == 1:
        ready.put(alone := ready.first(), queues_fair.rank(alone, by_priority))
    ready.put(queue, queues_fair.rank(queue, by_priority))


def _tally(counts: dict[int, int], value: int | None, change: int) -> None:
    if value is not None:
        counts[value] = counts.get(value, 0) + change
        if not counts[value]:
            del counts[value]
