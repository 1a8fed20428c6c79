"""The core's decisions as parts of tasks' traces."""

from collections import defaultdict
from collections.abc import Iterator

from raykorn.protocol import messages as m
from raykorn.protocol.jobs import attempt_of
from raykorn.tracing.spans import (
    ALLOCATE,
    ALLOCATION,
    ASK,
    ATTEMPT,
    DISPATCH,
    PREEMPTED,
    PREEMPTING,
    RELEASE,
    Attributes,
    SpanRecord,
    tagged,
    task_of,
)


class CoreSpans:
    """Puts each decision under the hop that brought its ask. It lasts for one session."""

    def __init__(self, spans: list[SpanRecord]) -> None:
        self._spans = spans  # gathered for the next turn
        self.asks: dict[str, str] = {}  # by attempt's key: the tagged name of that hop
        self._ended: list[str] = []  # the keys to forget, once this turn's decisions are traced

    def on_hops(self, batch: m.Batch, now: float) -> None:
        ask, release = (tagged(f"{DISPATCH} {topic}", batch.tag) for topic in (ASK, RELEASE))
        for key, topic, _ in batch.traced:
            if topic == ASK:
                self.asks[key] = ask
            else:
                self._spans.append(SpanRecord(key, RELEASE, now, parent=release))
                self._ended.append(key)

    def on_withdrawal(self, message: m.Withdraw) -> None:
        self._ended += message.keys

    def on_decisions(self, decisions: list[m.Message], now: float) -> None:
        if decisions:
            self._spans += self._spans_of(decisions, now)
        for key in self._ended:
            self.asks.pop(key, None)
        self._ended.clear()

    def _spans_of(self, decisions: list[m.Message], now: float) -> Iterator[SpanRecord]:
        victims: dict[str, list[str]] = defaultdict(list)  # their keys, by what evicted them
        tag = str(now)  # a new core may decide the same again

        def record(key: str, name: str, about: Attributes, *links: str) -> SpanRecord:
            parent = self.asks.get(attempt_of(key), ATTEMPT)
            return SpanRecord(key, name, now, None, about, "", links, tag, parent)

        for message in decisions:
            match message:
                case m.Inherited():
                    span = record(message.key, ALLOCATE, _place(message) | {"successor": True})
                    span.start = span.end = message.named_at
                    yield span
                case m.Granted():
                    yield record(message.key, ALLOCATE, _place(message))
                case m.GangGranted():
                    yield from (record(one.key, ALLOCATE, _place(one)) for one in message.members)
                case m.Dropped():
                    self._ended.append(message.key)
                case m.Evict(cause=m.Cause.PREEMPTED):
                    victims[message.by].append(message.key)
                case m.Nominated(key=key, node=node) if evicted := victims.pop(key, None):
                    named = ", ".join(map(task_of, evicted))
                    yield record(key, PREEMPTING, {"victims": named, "node": node}, *evicted)
                    by: Attributes = {"by": task_of(key), "node": node}
                    yield from (record(victim, PREEMPTED, by, key) for victim in evicted)
        for cause, evicted in victims.items():  # these were evicted for a lowered maximum
            yield from (record(victim, PREEMPTED, {"by": cause}) for victim in evicted)


def hops_of(decision: m.Message, now: float) -> list[m.Hop]:
    """A grant has one for each attempt, however many bundles that has."""
    grants = decision.members if isinstance(decision, m.GangGranted) else [decision]
    keys = [one.key for one in grants if isinstance(one, m.Granted)]
    return [(key, ALLOCATION, tagged(ALLOCATE, str(now))) for key in keys if key == attempt_of(key)]


def _place(grant: m.Granted) -> Attributes:
    if grant.devices:
        return {"node": grant.node, "gpus": ",".join(map(str, grant.devices))}
    return {"node": grant.node}
