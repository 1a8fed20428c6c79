"""Fair share over time."""

from collections import Counter

import pytest

from raykorn.actors.core.policies.fair_share import FairShareOverTime
from raykorn.protocol import messages as m
from tests.actors.core.harness import Harness, queue

HOUR, DAY = 3600, 86400
TEAMS = {  # the queue and user of applications a and b
    "queues": (("t.x", "ines"), ("t.y", "ines")),
    "users": (("t.x", "ines"), ("t.x", "omar")),
}


def cluster(half_life):
    leaves = "queues: [{name: x}, {name: y}]"
    core = Harness(f"[{queue('t', leaves, fairshare_halflife=half_life)}]")
    core.node("n1", cpu=10)
    return core


def checkpoint(core, now):
    (saved,) = core.partition.policies[FairShareOverTime].save(now)
    return saved


def hour(core, apps):
    """Each wants the whole cluster for an hour. Returns what each got."""
    keys = [f"{app}-{core.now}-{n}" for app in apps for n in range(10)]
    core.ask(*keys)
    got = Counter(key[0] for key in core.placed)
    core.wait(HOUR)
    core.release(*keys)
    return got


def after_a_week(between, half_life="1d"):
    core = cluster(half_life)
    for app, (leaf, user) in zip("ab", TEAMS[between], strict=True):
        core.app(app, f"root.{leaf}", user, keep=True)
    for _ in range(7 * 24):
        hour(core, "a")
    return core


@pytest.mark.parametrize("between", TEAMS)
def test_one_that_was_idle_goes_ahead_of_one_that_ran_all_week_and_then_they_converge(between):
    core = after_a_week(between)
    shares = [hour(core, "ab")["b"] for _ in range(5 * 24)]
    assert (shares[0], shares[-24:]) == (10, [5] * 24)
    assert 5 < shares[12] < 10


def test_without_the_property_the_past_does_not_count():
    assert hour(after_a_week("queues", half_life="0"), "ab") == {"a": 5, "b": 5}


@pytest.mark.parametrize("between", TEAMS)
def test_a_new_core_that_is_given_the_past_decides_alike(between):
    old, new = after_a_week(between), cluster("1d")
    new.now = old.now
    new.send(checkpoint(old, old.now))
    for app, (leaf, user) in zip("ab", TEAMS[between], strict=True):
        new.app(app, f"root.{leaf}", user, keep=True)
    assert [hour(new, "ab") for _ in range(24)] == [hour(old, "ab") for _ in range(24)]


def test_use_halves_with_each_half_life_and_is_forgotten_in_the_end():
    core = after_a_week("users")
    core.send(m.RemoveApp("a"), m.RemoveApp("b"))
    (before,), (after,) = (
        [p.average["vcore"] for p in checkpoint(core, core.now + d).past if p.average and p.user]
        for d in (0, DAY)
    )
    assert (before, after) == pytest.approx((10_000 * (1 - 2**-7), before / 2))
    core.wait(30 * DAY)
    core.node("n2", cpu=1)
    assert checkpoint(core, core.now).past == []
