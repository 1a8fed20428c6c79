"""One partition's scheduler: messages and the time go in, decisions come out."""

from raykorn.actors.core import reservations
from raykorn.actors.core.applications import Applications
from raykorn.actors.core.granting import grant_in_order
from raykorn.actors.core.lines import Line
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.policies.backfill.order import Backfill
from raykorn.actors.core.policies.preemption.review import Preemption
from raykorn.actors.core.queries.explain.explainer import Explainer
from raykorn.actors.core.shapes import Shape
from raykorn.actors.core.state import State
from raykorn.actors.runtime.timers import earliest
from raykorn.protocol import messages as m
from raykorn.protocol.queues.config import PartitionConfig

REVIEW_INTERVAL = 0.5
NODES_EXPLAINED = 10_000  # looks at a node, in one review


class Partition:
    """It begins with a snapshot, and grants nothing until that has ended."""

    def __init__(self, config: PartitionConfig, explains: bool = True) -> None:
        self._explains = explains  # its grants say in full what they waited for
        self.state = State(config)
        self.preemption = Preemption(self.state)
        self.backfill = Backfill(self.state)
        self.applications = Applications(self.state, self.preemption.claims)
        self.whole = False  # the snapshot has ended
        self._paused = False
        self._foreign: dict[str, Node] = {}
        self._unfinished = False  # the next pass may have something to do
        self._review_at: float | None = None
        self._last_review = float("-inf")

    def handle(self, message: m.Message, now: float) -> None:
        state, applications = self.state, self.applications
        state.now = now
        self._unfinished = True
        match message:
            case m.Ask():
                applications.ask(message)
                if message.required_node:  # it reserves and preempts with no delay
                    self._last_review = float("-inf")
            case m.Release():
                if request := state.requests.get(message.key):
                    applications.end(request)
            case m.AskGang():
                applications.ask_gang(message)
            case m.AddApp():
                applications.add(message)
            case m.RemoveApp():
                if app := state.apps.get(message.id):
                    applications.remove(app)
            case m.MoveDevices():
                self._move_devices(message)
            case m.SetTags() if (request := state.requests.get(message.key)) and request.node:
                request.node.book(request.shape, request.devices, -1)
                request.shape = request.shape.with_tags(message.tags)
                request.node.book(request.shape, request.devices, +1)
            case m.SetNode():
                state.backlog.room_on(state.nodes.set(message))
                state.backlog.capacity_changed()
            case m.RemoveNode():
                self._remove_node(message.name)
            case m.SetForeign():
                self._set_foreign(
                    message.key, message.node, Shape(message.resources, tags=message.tags)
                )
            case m.RemoveForeign():
                self._set_foreign(message.key, "", None)
            case m.Reload():
                self._reload(message)
            case m.UsageCheckpoint():
                state.trails.restore(message.past)
            case m.SnapshotEnd():
                self.whole = True
                state.tree.prune_all()
                state.out.append(m.Synced())
            case m.Pause():
                self._paused = True

    def schedule(self, now: float, may_grant: bool = True) -> list[m.Message]:
        """Run one pass. Returns all that has been decided since the last."""
        state = self.state
        state.now = now
        if may_grant and (when := self.deadline()) is not None and when <= now:
            self._pass()
        out, state.out = state.out, []
        return out

    def deadline(self) -> float | None:
        """When the next pass is due. None means that only a message can give it work."""
        if self._paused or not self.whole:
            return None
        if self._unfinished:
            return self.state.now
        return earliest(self._review_at, self.applications.timers.deadline())

    def _pass(self) -> None:
        state, applications = self.state, self.applications
        if applications.quota_changed:
            self._reindex()
        if state.trails.fade():
            state.backlog.capacity_changed()
        changed = self._unfinished
        applications.update()
        applications.fire_timers()
        changed |= bool(state.touched)
        applications.update()
        self.preemption.claims.settle()
        self._unfinished = grant_in_order(state, self.backfill) or bool(state.grants)
        applications.update()
        if changed:
            self._review_soon()
        if not self._unfinished and self._review_at is not None and self._review_at <= state.now:
            self._review()

    # Preemption, bookings and reservations look at all that is blocked, so they run at most twice a
    # second, and only after a change or when an ask has waited long enough.

    def _review_soon(self) -> None:
        state = self.state
        if state.backlog or self.preemption.claims.held or state.config.quota_preemption:
            soonest = max(state.now, self._last_review + REVIEW_INTERVAL)
            self._review_at = earliest(self._review_at, soonest)
        else:
            self._review_at = None

    def _review(self) -> None:
        state = self.state
        self._last_review = state.now
        before = (len(state.out), dict(state.reservations))
        preempt_at = self.preemption.review(lines := list(state.backlog.all_lines()))
        if len(state.out) > before[0]:  # claims have changed the backlog
            lines = list(state.backlog.all_lines())
        rebooked = self.backfill.review(lines if state.backlog.backfills else [])
        reserve_at = reservations.review(state, lines)
        if (when := earliest(preempt_at, reserve_at, self.backfill.due)) is not None:
            when = max(when, state.now + REVIEW_INTERVAL)
        self._review_at = when
        self._unfinished = rebooked or before != (len(state.out), state.reservations)
        if self._explains:
            self._explain(lines)

    def _explain(self, lines: list[Line]) -> None:
        """So that a grant's trace can say what it waited for, as `why` would have."""
        explainer, nodes = Explainer(self.state), len(self.state.nodes.by_name)
        for line in lines:
            if line.explained is None and len(explainer.shapes) * nodes < NODES_EXPLAINED:
                line.explained = line.obstacle or line.blocker() or line.shape
                line.waited_for = explainer.summary(line) or line.waited_for

    # Nodes

    def _remove_node(self, name: str) -> None:
        state = self.state
        if (node := state.nodes.by_name.get(name)) is None:
            return
        for request in list(node.requests.values()):
            if request.granted:
                self.applications.drop(request, f"node {name} is gone", node_is_gone=True)
            elif request in self.preemption.claims.held:  # its gang's may have gone already
                self.preemption.claims.abandon(request)
        if node.reserved_for:
            state.unreserve(node.reserved_for)
        for key in list(node.foreign):
            self._set_foreign(key, "", None)
        state.nodes.remove(node)
        state.backlog.capacity_changed()

    def _set_foreign(self, key: str, node_name: str, shape: Shape | None) -> None:
        if old := self._foreign.pop(key, None):
            self.state.ledger.set_foreign(old, key, None)
        if node := self.state.nodes.by_name.get(node_name):
            self._foreign[key] = node
            self.state.ledger.set_foreign(node, key, shape)

    def _move_devices(self, message: m.MoveDevices) -> None:
        request = self.state.requests.get(message.key)
        if request and (node := request.node):
            self.state.ledger.credit(request)
            self.state.ledger.charge(request, node, message.devices)
            for key, (shape, _) in list(node.foreign.items()):  # its devices were only a guess
                self.state.ledger.set_foreign(node, key, shape)

    # Configuration

    def _reload(self, message: m.Reload) -> None:
        state = self.state
        if not (objection := state.tree.objection(message.config)):
            self._reindex(message.config)
            self.preemption.quota_cuts.due()  # their delays run from this moment
        state.out.append(m.Reloaded(message.ticket, objection))

    def _reindex(self, config: PartitionConfig | None = None) -> None:
        """Take everything out of the indexes and put it back, rather than patch each in place."""
        state = self.state
        waiting = [(r, r.lane.line.shape) for r in state.requests.values() if r.lane]
        for request, _ in waiting:
            state.backlog.remove(request)
        for booking in state.bookings:
            state.bookings.remove(booking)
        for app in state.apps.values():
            state.ledger.close_account(app)
        state.backlog.refresh()
        if config:
            state.config = config
            state.tree.configure(config)
            state.tree.prune_all()
            state.nodes.configure(config)
        for app in state.apps.values():
            state.ledger.open_account(app)
            self.applications.watch_age(app)
        for request, shape in waiting:
            state.backlog.add(request, shape)
        state.backlog.capacity_changed()
        self.applications.quota_changed = False
