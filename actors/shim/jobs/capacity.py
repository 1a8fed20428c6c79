"""Holds in Ray what the core has granted, so that Ray gives it to nobody else.

Theory of operation
-------------------
Ray is far too slow to make a placement group for each task. So the shim holds each node's capacity
in a few groups, called blocks, and shares them out itself. A task may start once the ready blocks
of its node cover it and all the others there. A GPU, or a share of one, is a block of its own,
because Ray picks the device, and learning which one is slow.

Growing. A task that is not covered waits, and its node joins a queue. When Ray can take another
order, the first node orders all that it lacks by then, and more if there is a backlog. So the
slower Ray is, the fewer and larger the orders are.

Shrinking. What a node has not needed for a few seconds is given back, and so is all that is idle
when a gang, a Ray program or a drain needs the room. Whole blocks go first. One that is partly in
use is replaced by a smaller one, which is made before the old one goes if the node has room for
both. If it has not, Ray's books are short of that part until the new one is ready.

Other groups. A Ray program has a group of its own, as does a task that an older release started. A
gang gets its GPUs from blocks, and the rest from the placeholder manager, whose groups become
blocks when the gang starts.

Ready blocks are in the journal. An order is not, so a new shim removes it as an orphan.
"""

from collections import Counter
from collections.abc import Callable, Iterable

from raykorn.actors.runtime.placement_groups import Order, PlacementGroups
from raykorn.actors.runtime.timers import Timers, earliest
from raykorn.actors.shim.jobs.blocks import NodeBlocks, pooled
from raykorn.actors.shim.jobs.gpu_blocks import Share
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import Block, Task
from raykorn.protocol import backend as b
from raykorn.protocol.messages import Devices, RemovePlaceholder
from raykorn.protocol.resources import GPU, Resources, nonzero, total

IDLE_PERIOD = 3.0  # capacity is given back once it has not been needed for two of these
SLOW_GROWTH_FOR = 60.0  # after a backlog has failed to use what was held for it
# Ray is tested with about so many groups. A larger cluster gets fewer and larger blocks.
USUAL_GROUPS = 1000


class Capacity:
    def __init__(self, state: State, on_covered: Callable[[Task, Devices], None]) -> None:
        self._state = state
        self._on_covered = on_covered  # called for a task that `take` had left waiting
        self.groups = PlacementGroups(state.commands, state.counters.placement_group)
        self.nodes: dict[str, NodeBlocks] = {}  # those on which we hold or want anything
        self.timers: Timers[NodeBlocks] = Timers()  # when each one's period ends
        self._node_of: dict[int, NodeBlocks] = {}  # by the id of each block and order
        # Two ordered sets of nodes.
        self._changed: dict[NodeBlocks, None] = {}  # to be looked at in this turn
        self._may_grow: dict[NodeBlocks, None] = {}  # they wait for their turn to order

    def new_id(self) -> int:
        self._state.counters.placement_group += 1
        self._state.counters_changed = True
        return self._state.counters.placement_group

    # Tasks

    def take(self, task: Task, need: Resources) -> Devices | None:
        """Give the task its part of the blocks, and return its GPUs. With None, it has to wait."""
        node = self._open(task.node)
        if (devices := node.find(need, task.devices)) is None:
            node.waiting[task] = need
            self._may_grow[node] = None
        else:
            node.charge(task, need, devices)
        return devices

    def give_up(self, task: Task, successor: Task | None = None) -> None:
        """The task needs its part no longer. A successor takes that over."""
        if (node := self.nodes.get(task.node)) is None:
            return
        if successor and task in node.users:
            node.users[successor] = node.users.pop(task)
        elif task in node.users:
            node.credit(task)
            self._touch(node)
        elif node.waiting.pop(task, None) is not None:
            self._touch(node)

    def waiting_for(self, order: Order) -> list[Task]:
        """The tasks that wait for a block that has been ordered."""
        node, names = self._node_of[order.command.id], order.command.resources.keys()
        return [task for task, need in node.waiting.items() if not names.isdisjoint(need)]

    # Other groups

    def make_room(self, id: int, bundles: Iterable[tuple[str, Resources]]) -> None:
        """A group that is no block will hold so much on each of these nodes."""
        for name, resources in bundles:
            node = self._open(name)
            node.other_groups[id] = total([node.other_groups.get(id, {}), resources])
            self._changed[node] = None

    def forget_group(self, id: int, names: Iterable[str]) -> None:
        for node in filter(None, map(self.nodes.get, names)):
            node.other_groups.pop(id, None)
            self._touch(node)

    def take_placeholder(self, task: Task, resources: Resources) -> None:
        """A gang's member moves into its placeholder, which becomes a block of its node."""
        node = self.nodes[task.node]
        if (held := node.other_groups.pop(task.placeholder, None)) is not None:
            block = Block(task.placeholder, task.node, task.generation, held, was_placeholder=True)
            self._add(node, block)
        if task in node.users:  # for its GPUs
            node.credit(task)
        node.charge(task, resources, task.devices)

    # The backend

    def is_ours(self, id: int) -> bool:
        """Whether the group is a block, or an order for one."""
        return id in self._node_of

    def block_ready(self, event: b.PlacementGroupReady) -> None:
        node = self._node_of[event.id]
        resources = node.orders.pop(event.id)
        device = event.devices[0] if GPU in resources else None
        self._add(node, Block(event.id, node.node.name, node.node.generation, resources, device))
        self._changed[node] = None

    def block_lost(self, id: int) -> list[Task]:
        """It is ordered again. Returns the tasks on its GPU, which Ray may now give to others."""
        node = self._node_of[id]
        block = node.blocks[id]
        self._remove(node, block)
        self._changed[node] = None
        return node.users_without_gpu(block)

    def has_room_for(self, order: Order) -> bool:
        """Whether foreign work, as far as it is known, leaves the order's node all it needs."""
        node = self._node_of[order.command.id]
        free = Counter(node.node.capacity) - Counter(node.node.foreign)
        return not Counter(total([*node.needs(), *node.other_groups.values()])) - free

    def order_missed(self, order: Order) -> None:
        """Try again, with no more than is needed."""
        node, id = self._node_of[order.command.id], order.command.id
        needed = pooled(node.demand() - node.held)
        ordered = pooled(total(node.orders.values()))
        if GPU not in order.command.resources and ordered != needed:
            self._withdraw_orders(node, with_gpus=False)
            self._order(node, [needed] if needed else [], misses=order.misses)
        elif GPU in order.command.resources and not self.waiting_for(order):
            self._withdraw(node, id)
        else:
            self.groups.retry(order, self._state.now)
        node.grows_slowly_until = self._state.now + SLOW_GROWTH_FOR
        self._touch(node)

    def node_changed(self, up: b.NodeUp) -> None:
        if node := self.nodes.get(up.name):
            node.node = up
            self._changed[node] = None

    def node_lost(self, name: str) -> None:
        self.groups.forget_node(name)
        if node := self.nodes.get(name):
            self._withdraw_orders(node, with_gpus=True)
            for block in list(node.blocks.values()):
                self._remove(node, block)
            self._close(node)

    # Recovery

    def adopt_block(self, block: Block) -> None:
        up = self._state.nodes.get(block.node)
        if up and up.generation == block.generation:
            node = self._node_of[block.id] = self._open(block.node)
            node.add(block)
            self._touch(node)
            self._changed[node] = None
            if not block.was_placeholder:
                self.groups.adopt(block.id, ready=True)
        else:  # the listing finds it to be an orphan
            self._state.changed_blocks[block.id] = None

    def adopt_task(self, task: Task, need: Resources) -> None:
        """The previous shim gave the task its part. Lost CPUs and memory are ordered again."""
        node = self._open(task.node)
        node.charge(task, need, task.devices)
        self._changed[node] = None

    def blocks(self) -> Iterable[Block]:
        return (block for node in self.nodes.values() for block in node.blocks.values())

    def group_nodes(self) -> dict[int, str]:
        """The node of each block and order, by its id."""
        return {id: node.node.name for id, node in self._node_of.items()}

    # Turns

    def advance(self) -> None:
        now = self._state.now
        for node in self.timers.due(now):
            self._end_period(node)
        while self._changed:
            changed, self._changed = self._changed, {}
            for node in changed:
                if self.nodes.get(node.node.name) is node:
                    self._update(node)
        self.groups.expire_in_flight(now)
        while self._may_grow and not self.groups.is_busy:
            node = next(iter(self._may_grow))
            del self._may_grow[node]
            self._grow(node)
        self.groups.send(now)

    def next_timer(self) -> float | None:
        return earliest(self.timers.deadline(), self.groups.next_timer())

    def _update(self, node: NodeBlocks) -> None:
        for task, need in list(node.waiting.items()):
            # Covering one task can end others, as when its gang is given up.
            if task in node.waiting and (devices := node.find(need, task.devices)) is not None:
                del node.waiting[task]
                node.charge(task, need, devices)
                self._on_covered(task, devices)
        if not (node.users or node.waiting):
            self._withdraw_orders(node, with_gpus=True)
        if node.replacing and not node.orders:
            self._shrink(node, node.demand(), needs_room=False)
        if self._is_emptying(node):
            self._remove_idle_gpus(node)
            self._shrink(node, node.demand(), needs_room=False)
        elif node.other_groups or node.node.foreign:
            self._make_way(node)
        if node.waiting or node.used - node.held:
            self._may_grow[node] = None
        elif node.is_empty:
            self._close(node)

    def _is_emptying(self, node: NodeBlocks) -> bool:
        """Whether nothing more will be granted there."""
        state = self._state
        return state.closing or node.node.draining or node.node.name in state.settings.drained

    def _make_way(self, node: NodeBlocks) -> None:
        """Give back what is held ahead of demand, if another group or foreign work lacks room."""
        if any(GPU in group for group in node.other_groups.values()):
            # Parts of GPUs may fit in total, and yet not on any one device.
            self._remove_idle_gpus(node)
        if min(pooled(node.room()).values(), default=0) >= 0:
            return
        demand = node.demand()
        if Counter(pooled(total(node.orders.values()))) - (demand - node.held):
            self._withdraw_orders(node, with_gpus=False)
        self._shrink(node, demand, needs_room=True)

    # Growing

    def _grow(self, node: NodeBlocks) -> None:
        state = self._state
        if shortfall := node.shortfall():
            is_wary = state.now < node.grows_slowly_until
            # Twice its even share of the backlog, since a second order costs more than idle room.
            to_come = 0 if is_wary else 2 * state.backlog / len(state.nodes)
            growth = node.grow_by(shortfall, to_come) if node.waiting else dict(shortfall)
            self._order(node, node.split(growth, USUAL_GROUPS // len(state.nodes)))
        missing = node.gpu_shortfall()
        if missing or any(GPU in ordered for ordered in node.orders.values()):
            self._remove_idle_gpus(node)  # they are of other sizes, and may be in the way
        self._order(node, missing)

    def _order(self, node: NodeBlocks, blocks: list[Resources], misses: int = 0) -> None:
        for resources in blocks:
            id = self.new_id()
            node.orders[id], self._node_of[id] = resources, node
            self.groups.create(b.CreatePlacementGroup(id, node.node.name, resources), misses)

    def _withdraw_orders(self, node: NodeBlocks, with_gpus: bool) -> None:
        node.replacing = None
        for id in [id for id, ordered in node.orders.items() if with_gpus or GPU not in ordered]:
            self._withdraw(node, id)

    def _withdraw(self, node: NodeBlocks, id: int) -> None:
        del node.orders[id], self._node_of[id]
        self.groups.remove(id)

    # Shrinking

    def _end_period(self, node: NodeBlocks) -> None:
        # A large backlog takes longer than two periods to reach the blocks that are held for it.
        backlog, before = self._state.backlog, len(node.blocks)
        is_filling = node.is_filling or self.groups.in_flight
        is_early = self._may_grow or (backlog >= len(self._state.nodes) and is_filling)
        lately, recent_gpus = node.end_period()
        if is_early:
            self._touch(node)
            return
        self._remove_idle_gpus(node, recent_gpus)
        if not (node.waiting or node.replacing or lately - node.held):
            self._withdraw_orders(node, with_gpus=True)
        # While all its CPUs are needed, idle memory is of little use to others.
        keeps_surplus = backlog and node.has_no_cpu_beside(lately)
        if not keeps_surplus:
            self._shrink(node, lately, needs_room=False)
        if backlog and (len(node.blocks) < before or node.replacing):
            node.grows_slowly_until = self._state.now + SLOW_GROWTH_FOR
        will_shrink = lately != node.demand() or (keeps_surplus and node.held - lately)
        if node.is_empty:
            self._close(node)
        elif will_shrink or node.orders or node.idle_gpu_blocks():
            self._touch(node)

    def _remove_idle_gpus(self, node: NodeBlocks, recent: Counter[Share] | None = None) -> None:
        for block in node.idle_gpu_blocks(recent):
            self._remove(node, block)

    def _shrink(self, node: NodeBlocks, keep: Counter[str], needs_room: bool) -> None:
        """Hold no more than `keep`, as far as that is worth a new group or the room is needed."""
        for block in node.spare_blocks(keep):
            self._remove(node, block)
        if not needs_room and (node.orders or self._state.closing):
            return
        node.replacing = None
        while names := _lacking(node, keep) if needs_room else node.large_surplus(keep):
            block, needed = node.block_to_shrink(names, keep)
            if needed and not Counter(needed) - +node.room() and not needs_room:
                node.replacing = block
            else:
                self._remove(node, block)
            most_blocks = USUAL_GROUPS // len(self._state.nodes)
            self._order(node, node.split(needed, most_blocks) if needed else [])
            if node.replacing:
                return
            keep = keep - Counter(needed)  # that part is on order now

    # Records

    def _open(self, name: str) -> NodeBlocks:
        if (node := self.nodes.get(name)) is None:
            node = self.nodes[name] = NodeBlocks(self._state.nodes[name])
        return node

    def _close(self, node: NodeBlocks) -> None:
        del self.nodes[node.node.name]
        self.timers.cancel(node)
        self._may_grow.pop(node, None)

    def _touch(self, node: NodeBlocks) -> None:
        """Something has been freed, which a waiting task may take, or which may stay idle."""
        if node not in self.timers:
            self.timers.set(node, self._state.now + IDLE_PERIOD)
        if node.waiting or node.orders or node.other_groups or self._is_emptying(node):
            self._changed[node] = None

    def _add(self, node: NodeBlocks, block: Block) -> None:
        node.add(block)
        self._node_of[block.id] = node
        self._state.changed_blocks[block.id] = block
        self._touch(node)

    def _remove(self, node: NodeBlocks, block: Block) -> None:
        node.discard(block)
        del self._node_of[block.id]
        self._state.changed_blocks[block.id] = None
        if block.was_placeholder:
            self._state.placeholders.send(RemovePlaceholder(block.id))
        else:
            self.groups.remove(block.id)


def _lacking(node: NodeBlocks, keep: Counter[str]) -> list[str]:
    """The resources that Ray has too little of on the node, and of which we hold some idle."""
    room = node.room()
    return [name for name in nonzero(node.held - keep) if room[name] < 0]
