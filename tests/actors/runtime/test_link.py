from random import Random

import pytest

from raykorn.actors.dispatcher.machine import CAPACITY, Dispatcher
from raykorn.actors.runtime import link
from raykorn.actors.runtime.link import Link
from raykorn.protocol.messages import Batch, Release


def take(end, batch, now=0.0):
    end.open_session_if_new(batch)
    return [message for ready in end.receive(batch, now) for message in ready.messages]


def joined(a_epoch=1, b_epoch=1):
    a, b = Link("a", a_epoch, "b"), Link("b", b_epoch, "a")
    for _ in range(3):
        for source, target in ((a, b), (b, a)):
            for batch in source.flush(0):
                take(target, batch)
    assert (a.settled, b.settled) == (True, True)
    return a, b


@pytest.mark.parametrize("seed", range(20))
def test_messages_arrive_once_and_in_order_over_any_transport(monkeypatch, seed):
    monkeypatch.setattr(link, "BATCH_SIZE", 3)
    random, (a, b) = Random(seed), joined()
    unsent, received, wire, now = [Release(str(n)) for n in range(200)], [], [], 0.0
    expected = unsent.copy()
    while unsent or not a.settled:
        now += random.uniform(0, 0.3)
        for _ in range(min(random.randint(0, 9), len(unsent))):
            a.send(unsent.pop(0))
        wire += [batch for end in (a, b) for batch in end.flush(now) * random.choice([0, 1, 1, 2])]
        random.shuffle(wire)
        for batch in [wire.pop() for _ in range(len(wire) // 2 + bool(wire))]:
            received += take(b if batch.receiver == "b" else a, batch, now)
    assert received == expected


def test_a_dead_epoch_is_not_heard_and_a_settled_link_sleeps():
    old, b = joined()
    assert old.deadline() is b.deadline() is None
    old.send(Release("late"))
    (late,) = old.flush(0)
    take(b, Link("a", 2, "b").flush(0)[0])
    assert take(b, late) == []


def test_back_pressure_holds_what_does_not_fit_the_window():
    a, _ = joined()
    for n in range(link.BATCH_SIZE * (link.WINDOW + 1)):
        a.send(Release(str(n)))
    assert len(a.flush(0)) == link.WINDOW
    assert a.congested


def traced(seq):
    return Batch("a", "b", 2, 1, seq, 0, False, b"", [(f"k{seq}", "ask", "wait")])


def test_the_dispatcher_is_bounded_ordered_and_delivers_one_at_a_time():
    dispatcher = Dispatcher()
    for seq in [3, 1, 2, 2, *range(4, 100)]:
        dispatcher.post(traced(seq))
    dispatcher.post(Batch("a", "b", 1, 1, 200, 0, False))
    batches, spans = dispatcher.take("b", 1)
    assert [batch.seq for batch in batches] == list(range(1, CAPACITY + 1))
    assert len(spans) == CAPACITY
    dispatcher.post(traced(1))
    assert dispatcher.take("b", 1) == ([], [])
    dispatcher.finish("b")
    assert dispatcher.take("b", 2) == ([traced(1)], []), "a repeat gets no second span"


def test_a_batch_that_was_overtaken_still_gets_its_span_once():
    dispatcher, keys = Dispatcher(), []
    for seq in (2, 1, 2, 1, 3):
        dispatcher.post(traced(seq))
        keys += [span.key for span in dispatcher.take("b", 0)[1]]
        dispatcher.finish("b")
    assert keys == ["k2", "k1", "k3"]
