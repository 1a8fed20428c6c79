"""What has happened in a partition, within bounds: events, ended applications and counts.

It only listens to the messages that go in and come out, and is lost with the core.
"""

from bisect import bisect_left
from collections import Counter, OrderedDict, deque
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

from raykorn.actors.core.records import App, Request
from raykorn.actors.core.state import State
from raykorn.protocol import messages as m
from raykorn.protocol.resources import Resources

EVENTS_KEPT = 100_000
APPS_KEPT = 1000
WAIT_BUCKETS = (0.01, 0.1, 1, 10, 60, 600, 3600, 6 * 3600, 86400)


# The numbers are those of YuniKorn's event records.
class Subject(IntEnum):
    APP, NODE, QUEUE = 2, 3, 4


class Change(IntEnum):
    SET, ADD, REMOVE = 1, 2, 3


class Detail(IntEnum):
    NONE, REQUEST_CANCEL = 0, 100
    APP_ALLOC, APP_REQUEST, APP_REJECT, APP_NEW, APP_ACCEPTED = 200, 201, 202, 203, 204
    APP_RUNNING, APP_COMPLETING, APP_COMPLETED, APP_FAILING = 206, 207, 208, 209
    APP_FAILED, APP_RESUMING = 210, 211
    NODE_DECOMMISSION, NODE_SCHEDULABLE, NODE_ALLOC = 300, 302, 303
    NODE_CAPACITY, NODE_OCCUPIED = 304, 305
    QUEUE_CONFIG, QUEUE_DYNAMIC, QUEUE_APP = 400, 401, 405
    ALLOC_CANCEL, ALLOC_PREEMPT, ALLOC_TIMEOUT, ALLOC_REPLACED = 500, 501, 502, 503
    ALLOC_NODE_REMOVED = 504


_EVICTIONS = {
    m.Cause.PREEMPTED: Detail.ALLOC_PREEMPT,
    m.Cause.TIMEOUT: Detail.ALLOC_TIMEOUT,
    m.Cause.REPLACED: Detail.ALLOC_REPLACED,
}

# Time, subject, its id, change, detail, the id that it refers to, resources, message.
Event = tuple[float, Subject, str, Change, Detail, str, Resources | None, str]


class Story(NamedTuple):
    """An application's life so far."""

    request: m.AddApp
    queue: str
    states: list[tuple[float, str]]
    rejection: str = ""


class History:
    def __init__(self) -> None:
        self._events: deque[Event] = deque(maxlen=EVENTS_KEPT)
        self._evicted: dict[str, Detail] = {}
        self._queues: dict[str, bool] = {}  # whether each is dynamic
        self.next_id = 0
        self.stories: dict[str, Story] = {}
        self.ended: OrderedDict[str, Story] = OrderedDict()
        self.rejected: OrderedDict[str, Story] = OrderedDict()
        self.counts: Counter[tuple[str, str]] = Counter()  # by what, and by queue
        self.waits = [0] * (len(WAIT_BUCKETS) + 1)
        self.waited = 0.0

    def events(self, start: int, count: int) -> list[Event]:
        back = self.next_id - start
        if not 0 < back <= len(self._events):
            return []
        return list(islice(reversed(self._events), max(back - count, 0), back))[::-1]

    @property
    def lowest_id(self) -> int:
        return self.next_id - len(self._events)

    def hear(self, message: m.Message, state: State, now: float) -> None:
        """Before the partition does."""
        match message:
            case m.Ask() if message.app in state.apps and message.key not in state.requests:
                detail = Detail.APP_ALLOC if message.node else Detail.APP_REQUEST
                self._add(
                    now,
                    Subject.APP,
                    message.app,
                    Change.ADD,
                    detail,
                    message.key,
                    message.resources,
                )
            case m.Release() if request := state.requests.get(message.key):
                self._end(request, self._evicted.pop(message.key, Detail.ALLOC_CANCEL), now)
            case m.AskGang():
                for member in message.members:
                    self.hear(member, state, now)
            case m.AddApp() if message.id not in self.stories:
                self.stories[message.id] = Story(message, message.queue, [(now, m.AppState.NEW)])
                self._add(now, Subject.APP, message.id, Change.ADD, Detail.APP_NEW)
            case m.RemoveApp() if app := state.apps.get(message.id):
                for request in app.requests.values():
                    self._end(request, self._evicted.pop(request.key, Detail.ALLOC_CANCEL), now)
                self._enter(
                    app.id, m.AppState.FAILED if message.failed else m.AppState.COMPLETED, now
                )
            case m.SetNode():
                self._set_node(message, state, now)
            case m.RemoveNode() if node := state.nodes.by_name.get(message.name):
                for request in node.requests.values():
                    self._evicted.pop(request.key, None)
                    self._end(request, Detail.ALLOC_NODE_REMOVED, now)
                self._add(now, Subject.NODE, node.name, Change.REMOVE, Detail.NODE_DECOMMISSION)
                self.counts["decommissioned", ""] += 1
            case m.SetForeign():
                self._add(
                    now,
                    Subject.NODE,
                    message.node,
                    Change.SET,
                    Detail.NODE_OCCUPIED,
                    "",
                    message.resources,
                )

    def note(self, decisions: list[m.Message], state: State, now: float) -> None:
        reloaded = False
        for message in decisions:
            match message:
                case m.Granted():
                    self._grant(message, state, now)
                case m.GangGranted():
                    for member in message.members:
                        self._grant(member, state, now)
                case m.Accepted() if story := self.stories.get(message.app):
                    self.stories[message.app] = story._replace(queue=message.queue)
                    self._add(
                        now, Subject.QUEUE, message.queue, Change.ADD, Detail.QUEUE_APP, message.app
                    )
                    self.counts["accepted", ""] += not story.request.placed
                case m.Rejected() if story := self.stories.pop(message.app, None):
                    story.states.append((now, "Rejected"))
                    _keep(self.rejected, story._replace(rejection=message.reason))
                    self._add(
                        now,
                        Subject.APP,
                        message.app,
                        Change.REMOVE,
                        Detail.APP_REJECT,
                        text=message.reason,
                    )
                    self.counts["rejected", ""] += 1
                case m.AppChanged():
                    self._enter(message.app, message.state, now)
                case m.Evict() if victim := state.requests.get(message.key):
                    self._evicted[message.key] = _EVICTIONS[message.cause]
                    self.counts[message.cause, victim.app.queue.path] += 1
                case m.Reloaded():
                    reloaded = True
        if reloaded or len(self._queues) != len(state.tree.by_path):
            self._compare_queues(state, now)

    def resume(self, state: State) -> None:
        """After a later snapshot, which it did not hear."""
        self.stories = {
            id: self.stories.get(id) or _first_sight(app, state) for id, app in state.apps.items()
        }
        self._evicted = {
            key: detail for key, detail in self._evicted.items() if key in state.requests
        }

    def _grant(self, grant: m.Granted, state: State, now: float) -> None:
        if request := state.requests.get(grant.key):
            resources = request.shape.resources
            self._add(
                now, Subject.APP, request.app.id, Change.ADD, Detail.APP_ALLOC, grant.key, resources
            )
            self._add(
                now, Subject.NODE, grant.node, Change.ADD, Detail.NODE_ALLOC, grant.key, resources
            )
            self.counts["allocated", request.app.queue.path] += 1
            wait = max(now - request.asked, 0)
            self.waits[bisect_left(WAIT_BUCKETS, wait)] += 1
            self.waited += wait

    def _end(self, request: Request, detail: Detail, now: float) -> None:
        about = (request.key, request.shape.resources)
        if request.granted and request.node:
            self._add(now, Subject.APP, request.app.id, Change.REMOVE, detail, *about)
            self._add(
                now, Subject.NODE, request.node.name, Change.REMOVE, Detail.NODE_ALLOC, *about
            )
            self.counts["released", request.app.queue.path] += 1
        else:
            self._add(
                now, Subject.APP, request.app.id, Change.REMOVE, Detail.REQUEST_CANCEL, *about
            )

    def _enter(self, id: str, new: m.AppState, now: float) -> None:
        if (story := self.stories.get(id)) is None or story.states[-1][1] == new:
            return
        story.states[19:] = [(now, new)]  # one that comes and goes keeps its first and its latest
        self._add(now, Subject.APP, id, Change.SET, Detail[f"APP_{new.name}"])
        if new in (m.AppState.COMPLETED, m.AppState.FAILED):
            _keep(self.ended, self.stories.pop(id))
            self._add(now, Subject.QUEUE, story.queue, Change.REMOVE, Detail.QUEUE_APP, id)
            self.counts[new.lower(), story.queue] += 1

    def _set_node(self, new: m.SetNode, state: State, now: float) -> None:
        if (old := state.nodes.by_name.get(new.name)) is None:
            self._add(now, Subject.NODE, new.name, Change.ADD, Detail.NONE, "", new.capacity)
        elif old.capacity != new.capacity:
            self._add(
                now, Subject.NODE, new.name, Change.SET, Detail.NODE_CAPACITY, "", new.capacity
            )
        if new.drained != bool(old and old.drained):
            text = f"schedulable: {str(not new.drained).lower()}"
            self._add(now, Subject.NODE, new.name, Change.SET, Detail.NODE_SCHEDULABLE, text=text)

    def _compare_queues(self, state: State, now: float) -> None:
        before = self._queues
        self._queues = {path: queue.dynamic for path, queue in state.tree.by_path.items()}
        for change, these, others in (
            (Change.ADD, self._queues, before),
            (Change.REMOVE, before, self._queues),
        ):
            for path in [path for path in these if path not in others]:
                detail = Detail.QUEUE_DYNAMIC if these[path] else Detail.QUEUE_CONFIG
                self._add(now, Subject.QUEUE, path, change, detail)
        for what, path in [key for key in self.counts if key[1] and key[1] not in self._queues]:
            self.counts[what, ""] += self.counts.pop((what, path))  # totals keep it

    def _add(
        self,
        now: float,
        subject: Subject,
        id: str,
        change: Change,
        detail: Detail,
        reference: str = "",
        resources: Resources | None = None,
        text: str = "",
    ) -> None:
        self._events.append((now, subject, id, change, detail, reference, resources, text))
        self.next_id += 1


def _keep(stories: OrderedDict[str, Story], story: Story) -> None:
    stories[story.request.id] = story
    if len(stories) > APPS_KEPT:
        stories.popitem(last=False)


def _first_sight(app: App, state: State) -> Story:
    return Story(m.AddApp(app.id, app.user, app.groups), app.queue.path, [(state.now, app.state)])
