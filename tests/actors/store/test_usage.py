from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Changes, Use
from raykorn.actors.store.usage import seconds_held
from raykorn.cluster.api.usage import usage
from tests.actors.rig import Rig

EPOCH = 30_000_000  # minutes; a real date, so that rounding is as in use
moments = st.floats(0, 600).map(lambda seconds: EPOCH * 60 + seconds)
minutes = st.integers(EPOCH - 1, EPOCH + 11)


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
