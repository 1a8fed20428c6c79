"""Runs a scenario on the real core with a virtual clock, acting as its resource manager."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import Any, NamedTuple

from msgspec.structs import replace

from raykorn.actors.core.partition import Partition
from raykorn.actors.core.queries.invariants import violations
from raykorn.protocol import messages as m
from raykorn.protocol import scenario as s
from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.queues.config import PartitionConfig, path_and_ancestors
from raykorn.protocol.queues.load import load_queues

PARTITION = "default"


class Allocation(NamedTuple):
    ask: m.Ask
    node: str


def replay(scenario: s.Scenario, source: str) -> list[str]:
    """Returns each expectation that was not met."""
    queues = load_queues(scenario.config, f"{source}: config")
    return play(scenario, InProcessDriver(queues.partition(PARTITION)), source)


def play(scenario: s.Scenario, driver: "ScenarioDriver", source: str) -> list[str]:
    """`replay`, on whichever core the driver reaches."""
    failures = []
    for number, step in enumerate(scenario.steps, start=1):
        try:
            found = driver.check(step) if isinstance(step, s.Expect) else driver.apply(step)
        except BadInput as error:
            raise BadInput(f"{source}: step {number}: {error}") from None
        failures += [f"step {number}: {failure}" for failure in found]
    return failures


class ScenarioDriver(ABC):
    """Carries out a scenario's steps. Like a shim, it knows the core only by its messages.

    A subclass supplies the transport.
    """

    def __init__(self) -> None:
        self._nodes: dict[str, m.SetNode] = {}  # as last sent, by name
        self._queues: dict[str, str] = {}  # the queue of each accepted application
        self._states: dict[str, str] = {}  # the last reported state of each application
        self._asks: dict[str, m.Ask] = {}  # every ask that was sent, by key
        self._live: dict[str, Allocation] = {}  # the allocations that have not ended, by key
        self._preempted: Counter[str] = Counter()  # preemptions in and below each queue
        self._reload_ok: bool | None = None  # whether the last reload was accepted

    @abstractmethod
    def _send(self, message: m.Message) -> None: ...

    @abstractmethod
    def _reload(self, text: str) -> None: ...

    @abstractmethod
    def _settle(self, seconds: float) -> list[str]:
        """Let time pass, and `_receive` the core's messages. Returns any broken invariants."""

    def apply(self, step: s.Step) -> list[str]:
        """Carry out a step, and run the core until it is idle. Returns any broken invariants."""
        match step:
            case s.AddNode():
                self._set_node(m.SetNode(step.id, step.resources, drained=step.drained))
            case s.ResizeNode():
                self._set_node(replace(self._node(step.id), capacity=step.resources))
            case s.ById(op="drain_node" | "undrain_node"):
                self._set_node(replace(self._node(step.id), drained=step.op == "drain_node"))
            case s.ById(op="remove_node"):
                del self._nodes[self._node(step.id).name]
                self._send(m.RemoveNode(step.id))
            case s.ById(op="remove_app"):
                self._live = {k: a for k, a in self._live.items() if a.ask.app != step.id}
                self._send(m.RemoveApp(step.id))
            case s.AddApp():
                self._add_app(step)
            case s.Ask():
                self._ask(step)
            case s.Release():
                for key in step.keys or self._with_prefix(step.prefix)[: step.count]:
                    self._release(key)
            case s.AddForeign():
                self._send(m.SetForeign(step.key, self._node(step.node).name, step.resources))
            case s.RemoveForeign():
                self._send(m.RemoveForeign(step.key))
            case s.ReloadConfig():
                self._reload(step.config)
        return self._settle(step.seconds if isinstance(step, s.Wait) else 0)

    def check(self, step: s.Expect) -> list[str]:
        """Returns each expectation of the step that is not met."""
        live = self._live.values()
        on_node = Counter(a.node for a in live)
        observed: dict[str, Any] = {
            "accepted": {app: app in self._queues for app in step.accepted},
            "queue": self._queues,
            "state": self._states,
            "allocations": Counter(a.ask.app for a in live if not a.ask.placeholder),
            "placeholders": Counter(a.ask.app for a in live if a.ask.placeholder),
            "prefix_allocations": Counter(key.rpartition("-")[0] for key in self._live),
            "queue_allocations": Counter(
                q for a in live for q in path_and_ancestors(self._queues[a.ask.app])
            ),
            "node_allocations": on_node,
            "preempted": self._preempted,
            "node_spread": sorted(on_node[name] for name in self._nodes),
            "reload_ok": self._reload_ok,
        }
        failures = []
        for field, actual in observed.items():
            if isinstance(expected := getattr(step, field), dict):
                default = 0 if isinstance(actual, Counter) else None
                pairs = [(f"{field}[{k}]", v, actual.get(k, default)) for k, v in expected.items()]
            else:
                pairs = [] if expected is None else [(field, expected, actual)]
            failures += [
                f"{what} is {got}, expected {want}" for what, want, got in pairs if got != want
            ]
        return failures

    def _receive(self, message: m.Message) -> None:
        match message:
            case m.Accepted():
                self._queues[message.app] = message.queue
                self._states.setdefault(message.app, m.AppState.NEW)
            case m.Rejected():
                self._states[message.app] = "Rejected"
            case m.AppChanged():
                self._states[message.app] = message.state
            case m.Granted():
                self._live[message.key] = Allocation(self._asks[message.key], message.node)
            case m.Dropped():
                self._live.pop(message.key, None)
            case m.Evict():
                if message.cause is m.Cause.PREEMPTED:
                    self._preempted.update(
                        path_and_ancestors(self._queues[self._asks[message.key].app])
                    )
                self._release(message.key)
            case m.Reloaded():
                self._reload_ok = not message.error

    def _node(self, name: str) -> m.SetNode:
        if name not in self._nodes:
            raise BadInput(f"there is no node {quote(name)}")
        return self._nodes[name]

    def _set_node(self, node: m.SetNode) -> None:
        self._nodes[node.name] = node
        self._send(node)

    def _add_app(self, step: s.AddApp) -> None:
        app = m.AddApp(step.id, step.user, step.groups, step.queue, step.tags, force=step.force)
        if step.placeholder_ask:
            hard = step.gang_style == "hard"
            app.task_groups = m.TaskGroups(step.placeholder_ask, hard, step.timeout)
        self._send(app)

    def _ask(self, step: s.Ask) -> None:
        for number in range(step.count):
            ask = m.Ask(
                f"{step.prefix}-{number}",
                step.app,
                step.resources,
                step.priority,
                required_node=step.required_node,
                task_group=step.task_group,
                placeholder=step.placeholder,
                preemptible=step.allow_preempt_self,
                may_preempt=step.allow_preempt_other,
                node=step.node,
            )
            self._asks[ask.key] = ask
            if ask.node:
                self._live[ask.key] = Allocation(ask, ask.node)
            self._send(ask)

    def _with_prefix(self, prefix: str) -> list[str]:
        """The keys of the live allocations that are named PREFIX-N, in order of N."""
        keys = [key for key in self._live if key.rpartition("-")[0] == prefix]
        return sorted(keys, key=lambda key: int(key.rpartition("-")[2]))

    def _release(self, key: str) -> None:
        self._live.pop(key, None)
        self._send(m.Release(key))


class InProcessDriver(ScenarioDriver):
    """Calls a core in this process, on a virtual clock."""

    def __init__(self, config: PartitionConfig) -> None:
        super().__init__()
        self._core = Partition(config)
        self._now = 0.0
        self._send(m.SnapshotEnd())

    def _send(self, message: m.Message) -> None:
        self._core.handle(message, self._now)

    def _settle(self, seconds: float) -> list[str]:
        until = self._now + seconds
        while (when := self._core.deadline()) is not None and when <= until:
            self._now = max(self._now, when)
            for message in self._core.schedule(self._now):
                self._receive(message)
        self._now = until
        return violations(self._core)

    def _reload(self, text: str) -> None:
        try:
            self._send(m.Reload(0, load_queues(text, "config").partition(PARTITION)))
        except BadInput:
            self._reload_ok = False
