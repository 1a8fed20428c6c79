import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Changes, Job, Stage, Task, Use
from raykorn.actors.store.sqlite import migrations
from raykorn.actors.store.usage import seconds_held, steps
from raykorn.cluster.api.usage import usage
from raykorn.protocol.jobs import Spec
from tests.actors.rig import Rig

EPOCH = 30_000_000  # minutes; a real date, so that rounding is as in use
spans = st.sampled_from([10, 200, 5000])  # minutes; a few of them, a few hours, or a few days
moments = spans.flatmap(lambda span: st.floats(EPOCH * 60, (EPOCH + span) * 60))
minutes = spans.flatmap(lambda span: st.integers(EPOCH - 1, EPOCH + span + 1))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 8000), moments, moments)), minutes, minutes)
def test_any_period_is_charged_exactly_its_overlap_with_each_attempt(attempts, one, other):
    since, until = sorted([one, other])
    uses = [Use("root.q", "ines", {"vcore": n}, *sorted(span)) for n, *span in attempts]
    with closing(Journal.in_memory()) as journal:
        for use in uses:
            journal.commit(0, Changes(uses=[use]))
        held = seconds_held(journal.usage(since, until), since, until)
    overlaps = [max(min(u.end, until * 60) - max(u.start, since * 60), 0) for u in uses]
    expected = sum(u.resources["vcore"] * time for u, time in zip(uses, overlaps, strict=True))
    assert held["root.q", "ines", "vcore"] == pytest.approx(expected, abs=0.1)


def test_the_migration_totals_the_usage_that_is_there():
    starts = range(EPOCH * 60, EPOCH * 60 + 300_000, 7001)
    uses = [Use("root.q", "ines", {"vcore": 1000}, at, at + at % 9000) for at in starts]
    totals = "SELECT * FROM usage_totals"
    with closing(sqlite3.connect(":memory:")) as old, closing(Journal.in_memory()) as new:
        old.executescript(migrations.FORMAT_1)
        old.executemany("INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?)", steps(uses))
        migrations._apply(old, 1)
        new.commit(0, Changes(uses=uses))
        assert old.execute(totals).fetchall() == new._db.connection.execute(totals).fetchall() != []


def sqlite_steps_of_usage(days, waiting):
    """A task ends in every minute, and one runs while others of its job wait."""
    minutes = range(EPOCH // 2, EPOCH // 2 + days * 1440)  # in the past
    uses = [Use("root.q", "ines", {"vcore": 1000}, 60 * n, 60 * n + 36) for n in minutes]
    spec = Spec(["true"], {"vcore": 1000}, count=1 + waiting)
    tasks = [Task(1, index, 1, Stage.WAITING, 0.0) for index in range(spec.count)]
    tasks[0].stage, tasks[0].started = Stage.RUNNING, 0.0
    job, counted = Job(1, "", spec, "omar", [], 0.0, "root.q", running=1), []
    with closing(Journal.in_memory()) as journal:
        journal.commit(0, Changes([job], tasks, uses=uses))
        journal._db.connection.set_progress_handler(lambda: counted.append(1), 10)
        ines, omar = usage(journal, 60 * (minutes.start + 100), 60 * minutes.stop, ["user"])
    assert (ines.hours, omar.user) == ({"vcore": pytest.approx(len(uses) / 100 - 1)}, "omar")
    return len(counted)


def test_the_cost_of_usage_grows_with_neither_busy_minutes_nor_waiting_tasks():
    assert sqlite_steps_of_usage(days=6, waiting=1000) < 1.2 * sqlite_steps_of_usage(2, 0)


def test_usage_counts_every_attempt_and_bundle_and_outlasts_its_jobs():
    rig = Rig("[{name: q}, {name: r}]", [("n1", 4)])
    rig.submit("sleep 1800 false", retries=1, gpu=0.5)
    rig.submit("sleep 3600", queue="r", bundles=3)
    rig.wait(1000)
    rig.restart("shim")
    rig.wait(4000)
    rig.journal.prune(kept=0)
    rows = usage(rig.journal, 0, rig.now, ["queue"])
    assert [(row.queue, row.user, row.hours) for row in rows] == [
        ("root.q", None, {"vcore": 1, "nvidia.com/gpu": 0.5}),
        ("root.r", None, {"vcore": 3}),
    ]
    assert [row.hours["vcore"] for row in usage(rig.journal, 0, rig.now, ["user"])] == [4]
