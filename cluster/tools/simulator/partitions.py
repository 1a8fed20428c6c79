"""A simulated cluster whose nodes can be cut off. Their processes go on until they are fenced."""

from collections.abc import Callable
from functools import partial

from raykorn.cluster.backends.simulated.cluster import Client, Node, SimulatedCluster
from raykorn.protocol import backend as b


class PartitionedCluster(SimulatedCluster):
    def __init__(self, emit: Callable[[Client, b.Event], None]) -> None:
        super().__init__(self._emit_unless_cut_off)
        self._deliver = emit
        # By the name of each node that is cut off: the commands that their senders keep repeating.
        self.cut_off: dict[str, list[tuple[Client, b.NodeCommand]]] = {}
        self._fences: dict[str, Callable[[], None]] = {}  # their timers

    def cut(self, name: str, now: float) -> None:
        self.cut_off[name] = []
        self._fences[name] = fence = partial(self._fence, self.nodes[name])
        self.timers.set(fence, now + self.nodes[name].up.fence_after)

    def declare_dead(self, name: str) -> None:
        """Ray gives up on a node that is cut off, which goes on working."""
        self.nodes[name].alive = False
        self._broadcast(b.NodeDown(name))

    def heal(self, name: str, now: float) -> None:
        node, commands = self.nodes[name], self.cut_off.pop(name)
        self.timers.cancel(self._fences.pop(name))
        if not node.alive:
            self._fence(node)  # it hears that it has been declared dead
            return
        for event in node.disk.values():
            self._broadcast(event)
        for client, command in commands:
            self.perform(client, command, now)

    def perform(self, client: Client, command: b.Command, now: float) -> None:
        if isinstance(command, b.Fence) and command.after:
            self._now = now
            self._answer(client, command)
        elif isinstance(command, b.NodeCommand) and command.node in self.cut_off:
            self.cut_off[command.node].append((client, command))
        else:
            super().perform(client, command, now)

    def _answer(self, client: Client, fence: b.Fence) -> None:
        node, fenced = self.nodes[fence.node], b.Fenced(fence.generation, fence.after)
        if not (node.alive and node.up.generation == fence.generation):  # it may only be cut off
            self.timers.set(partial(self._emit, client, fenced), self._now + fence.after)
        elif fence.node in self.cut_off:
            self.timers.set(partial(self._answer, client, fence), self._now + 1)
        else:
            self._emit(client, fenced)

    def _fence(self, node: Node) -> None:
        self.kill_processes(node, self._now)

    def _emit_unless_cut_off(self, client: Client, event: b.Event) -> None:
        if not (isinstance(event, b.NodeEvent) and event.node in self.cut_off):
            self._deliver(client, event)
