"""The latest events, as YuniKorn's event API describes them."""

from collections import deque
from enum import IntEnum
from itertools import islice

from raykorn.protocol.resources import Resources

EVENTS_KEPT = 100_000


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


Kind = tuple[Subject, Change, Detail]
# Its time, its kind, the subject's id, the id that it refers to, resources and a message.
Event = tuple[float, Kind, str, str, Resources | None, str]

ASKED = (Subject.APP, Change.ADD, Detail.APP_REQUEST)
WITHDRAWN = (Subject.APP, Change.REMOVE, Detail.REQUEST_CANCEL)
ALLOCATED = (Subject.APP, Change.ADD, Detail.APP_ALLOC)
RELEASED = (Subject.APP, Change.REMOVE, Detail.ALLOC_CANCEL)
PREEMPTED = (Subject.APP, Change.REMOVE, Detail.ALLOC_PREEMPT)
TIMED_OUT = (Subject.APP, Change.REMOVE, Detail.ALLOC_TIMEOUT)
REPLACED = (Subject.APP, Change.REMOVE, Detail.ALLOC_REPLACED)
LOST = (Subject.APP, Change.REMOVE, Detail.ALLOC_NODE_REMOVED)
APP_ADDED = (Subject.APP, Change.ADD, Detail.APP_NEW)
APP_REJECTED = (Subject.APP, Change.REMOVE, Detail.APP_REJECT)
QUEUE_JOINED = (Subject.QUEUE, Change.ADD, Detail.QUEUE_APP)
QUEUE_LEFT = (Subject.QUEUE, Change.REMOVE, Detail.QUEUE_APP)
NODE_ADDED = (Subject.NODE, Change.ADD, Detail.NONE)
NODE_REMOVED = (Subject.NODE, Change.REMOVE, Detail.NODE_DECOMMISSION)
NODE_RESIZED = (Subject.NODE, Change.SET, Detail.NODE_CAPACITY)
NODE_DRAINED = (Subject.NODE, Change.SET, Detail.NODE_SCHEDULABLE)
NODE_OCCUPIED = (Subject.NODE, Change.SET, Detail.NODE_OCCUPIED)
NODE_ALLOCATED = (Subject.NODE, Change.ADD, Detail.NODE_ALLOC)
NODE_RELEASED = (Subject.NODE, Change.REMOVE, Detail.NODE_ALLOC)


class Events:
    """Events are numbered from zero, and only the latest are kept."""

    def __init__(self) -> None:
        self._kept: deque[Event] = deque(maxlen=EVENTS_KEPT)
        self.next_id = 0  # the number that the next event will get

    @property
    def lowest_id(self) -> int:
        return self.next_id - len(self._kept)

    def add(
        self,
        now: float,
        kind: Kind,
        id: str,
        reference: str = "",
        resources: Resources | None = None,
        text: str = "",
    ) -> None:
        self._kept.append((now, kind, id, reference, resources, text))
        self.next_id += 1

    def add_on_node(
        self, now: float, kinds: tuple[Kind, Kind], app: str, node: str, key: str, size: Resources
    ) -> None:
        """An allocation's start or end is an event of its application, and one of its node."""
        self._kept.append((now, kinds[0], app, key, size, ""))
        self._kept.append((now, kinds[1], node, key, size, ""))
        self.next_id += 2

    def since(self, start: int, count: int) -> list[Event]:
        """Up to `count` events from the one numbered `start`. Empty if that one is not kept."""
        back = self.next_id - start
        if not 0 < back <= len(self._kept):
            return []
        # Readers mostly want recent events, so the walk starts from the newest.
        return list(islice(reversed(self._kept), max(back - count, 0), back))[::-1]
