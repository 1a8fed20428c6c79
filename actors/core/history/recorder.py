"""What has happened in a partition, within bounds: events, ended applications and counts.

It only listens to the messages that go in and come out, and is lost with the core.
"""

from bisect import bisect_left
from collections import OrderedDict, defaultdict

from raykorn.actors.core.history import events as e
from raykorn.actors.core.history.applications import AppHistory
from raykorn.actors.core.model.latencies import Latencies
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.scheduling.applications import TIMED_OUT
from raykorn.protocol import messages as m

APPS_KEPT = 1000
STATES_KEPT = 20  # for one application
WAIT_BUCKETS = (0.01, 0.1, 1, 10, 60, 600, 3600, 6 * 3600, 86400)
_EVICTIONS = {
    m.Cause.PREEMPTED: e.PREEMPTED,
    m.Cause.TIMEOUT: e.TIMED_OUT,
    m.Cause.REPLACED: e.REPLACED,
}
_GRANT_EVENTS = (e.ALLOCATED, e.NODE_ALLOCATED)
_COUNTED_BY_QUEUE = ("allocated", "released", "completed", "failed", *m.Cause)


class History:
    def __init__(self) -> None:
        self.events = e.Events()
        self._add = self.events.add
        self._evicted: dict[str, e.Kind] = {}  # by key, the event that its release will be
        self._queues: dict[str, bool] = {}  # the paths last seen, and whether each is dynamic
        # Applications by id. Only the latest of those that ended or were rejected are kept.
        self.active: dict[str, AppHistory] = {}
        self.ended: OrderedDict[str, AppHistory] = OrderedDict()
        self.rejected: OrderedDict[str, AppHistory] = OrderedDict()
        # How often each thing has happened, by name and queue ("" for none or a removed one).
        self.counts: dict[tuple[str, str], int] = defaultdict(int)
        self.waits = [0] * (len(WAIT_BUCKETS) + 1)  # a histogram of the time from ask to grant
        self.waited = 0.0  # the sum of those times
        self.latencies = Latencies()  # each of its partitions adds to these in turn

    def record_message(self, message: m.Message, state: PartitionState, now: float) -> None:
        """Call it before the partition handles the message."""
        match message:
            case m.Ask() if message.app in state.apps and message.key not in state.requests:
                kind = e.ALLOCATED if message.node else e.ASKED
                self._add(now, kind, message.app, message.key, message.resources)
                if message.placeholder and (history := self.active.get(message.app)):
                    history.note_placeholder(message)
            case m.Release() if request := state.requests.get(message.key):
                self._end(request, now)
            case m.Withdraw():
                for request in filter(None, map(state.requests.get, message.keys)):
                    self._end(request, now)
            case m.GiveBack() if (request := state.requests.get(message.key)) and request.granted:
                self._end(request, now)
                self._add(now, e.ASKED, request.app.id, request.key, request.shape.resources)
            case m.AskGang():
                for member in message.members:
                    self.record_message(member, state, now)
            case m.AddApp() if message.id not in self.active:
                self.active[message.id] = AppHistory.of(message, now)
                self._add(now, e.APP_ADDED, message.id)
            case m.RemoveApp() if app := state.apps.get(message.id):
                for request in app.requests.values():
                    self._end(request, now)
                self._enter(
                    app.id, m.AppState.FAILED if message.failed else m.AppState.COMPLETED, now
                )
            case m.SetNode():
                self._set_node(message, state, now)
            case m.RemoveNode() if node := state.nodes.by_name.get(message.name):
                for request in state.ledger.requests_on(node):
                    self._evicted[request.key] = e.LOST
                    self._end(request, now)
                self._add(now, e.NODE_REMOVED, node.name)
                self.counts["decommissioned", ""] += 1
            case m.SetForeign():
                self._add(now, e.NODE_OCCUPIED, message.node, "", message.resources)

    def record_decisions(
        self, decisions: list[m.Message], state: PartitionState, now: float
    ) -> None:
        for message in decisions:
            match message:
                case m.Granted():
                    self._grant(message, state, now)
                case m.GangGranted():
                    for member in message.members:
                        self._grant(member, state, now)
                case m.Accepted() if history := self.active.get(message.app):
                    history.queue = message.queue
                    self._add(now, e.QUEUE_JOINED, message.queue, message.app)
                    self.counts["accepted", ""] += 0 if history.request.placed else 1
                case m.UpdateChecked() if message.queue and (old := self.active.get(message.app)):
                    if old.queue != message.queue:
                        self._add(now, e.QUEUE_LEFT, old.queue, message.app)
                        self._add(now, e.QUEUE_JOINED, message.queue, message.app)
                        old.queue = message.queue
                case m.Rejected() if history := self.active.pop(message.app, None):
                    history.states.append((now, "Rejected"))
                    history.rejection = message.reason
                    _keep(self.rejected, history)
                    self._add(now, e.APP_REJECTED, message.app, text=message.reason)
                    self.counts["rejected", ""] += 1
                case m.AppChanged():
                    self._enter(message.app, message.state, now)
                case m.Evict() if victim := state.requests.get(message.key):
                    self._evicted[message.key] = _EVICTIONS[message.cause]
                    self.counts[message.cause, victim.app.queue.path] += 1
                    if victim.placeholder and (history := self.active.get(victim.app.id)):
                        history.note_eviction(victim, message.cause)
                        if message.by == TIMED_OUT:
                            history.note_timeout()
                case m.Reloaded():
                    queues = state.tree.by_path  # a dynamic one may have been configured
                    self._queues |= {p: queues[p].dynamic for p in self._queues if p in queues}
        if state.tree.changes != []:
            self._record_queue_changes(state, now)

    def record_repeat(self, message: m.Message, now: float) -> None:
        """A later snapshot mostly repeats what has been recorded, and so makes no events."""
        if isinstance(message, m.AddApp) and message.id not in self.active:
            self.active[message.id] = AppHistory.of(message, now)

    def resume(self, state: PartitionState) -> None:
        """Catch up with the end of a snapshot."""
        self.active = {id: self.active[id] for id in state.apps}
        for id, history in self.active.items():
            history.queue = state.apps[id].queue.path
        self._evicted = {key: kind for key, kind in self._evicted.items() if key in state.requests}

    def _grant(self, grant: m.Granted, state: PartitionState, now: float) -> None:
        if request := state.requests.get(grant.key):
            app, size = request.app, request.shape.resources
            self.events.add_on_node(now, _GRANT_EVENTS, app.id, grant.node, grant.key, size)
            self.counts["allocated", app.queue.path] += 1
            wait = now - request.asked_at if now > request.asked_at else 0.0
            self.waits[bisect_left(WAIT_BUCKETS, wait)] += 1
            self.waited += wait

    def _end(self, request: Request, now: float) -> None:
        key, resources = request.key, request.shape.resources
        kind = self._evicted.pop(key, e.RELEASED)
        if request.granted and request.node:
            if history := self.active.get(request.app.id):
                history.note_usage(request.app)
            kinds = (kind, e.NODE_RELEASED)
            self.events.add_on_node(now, kinds, request.app.id, request.node.name, key, resources)
            self.counts["released", request.app.queue.path] += 1
        else:
            self._add(now, e.WITHDRAWN, request.app.id, key, resources)

    def _enter(self, id: str, new: m.AppState, now: float) -> None:
        if (history := self.active.get(id)) is None or history.states[-1][1] == new:
            return
        # An application can alternate between two states for ever. It keeps its first and latest.
        history.states[STATES_KEPT - 1 :] = [(now, new)]
        self._add(now, (e.Subject.APP, e.Change.SET, e.Detail[f"APP_{new.name}"]), id)
        if new in (m.AppState.COMPLETED, m.AppState.FAILED):
            _keep(self.ended, self.active.pop(id))
            self._add(now, e.QUEUE_LEFT, history.queue, id)
            self.counts[new.lower(), history.queue] += 1

    def _set_node(self, new: m.SetNode, state: PartitionState, now: float) -> None:
        old = state.nodes.by_name.get(new.name)
        if old is None or old.capacity != new.capacity:
            self._add(now, e.NODE_RESIZED if old else e.NODE_ADDED, new.name, "", new.capacity)
        if new.drained != bool(old and old.drained):
            self._add(now, e.NODE_DRAINED, new.name, text=f"schedulable: {not new.drained}".lower())

    def _record_queue_changes(self, state: PartitionState, now: float) -> None:
        tree = state.tree
        # A new partition has no list of changes yet, and is compared with the one before.
        touched = [*tree.by_path, *self._queues] if tree.changes is None else tree.changes
        tree.changes = []
        for path in touched:
            if path in tree.by_path and path not in self._queues:
                self._queues[path] = tree.by_path[path].dynamic
                self._add(now, _queue_event(e.Change.ADD, self._queues[path]), path)
        for path in touched:
            if path in self._queues and path not in tree.by_path:
                self._add(now, _queue_event(e.Change.REMOVE, self._queues.pop(path)), path)
                for what in _COUNTED_BY_QUEUE:
                    if count := self.counts.pop((what, path), 0):
                        self.counts[what, ""] += count  # so totals never fall


def _queue_event(change: e.Change, is_dynamic: bool) -> e.Kind:
    detail = e.Detail.QUEUE_DYNAMIC if is_dynamic else e.Detail.QUEUE_CONFIG
    return (e.Subject.QUEUE, change, detail)


def _keep(histories: OrderedDict[str, AppHistory], history: AppHistory) -> None:
    histories[history.request.id] = history
    if len(histories) > APPS_KEPT:
        histories.popitem(last=False)
