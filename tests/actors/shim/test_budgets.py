"""Queues' GPU and CPU budgets. The rig's clock starts early on 1 January 1970."""

from random import Random

import pytest

from raykorn.actors.core.queries.estimates import look_ahead
from raykorn.actors.shim.jobs.configuration import ReloadRequest
from raykorn.cluster.api.usage import usage
from raykorn.protocol import messages as m
from raykorn.protocol.jobs import Requester
from tests.actors.core.harness import partition_config, queue
from tests.actors.rig import Rig

FEBRUARY = 31 * 86400


def left(rig, path):
    (view,) = rig.shim.state.budgets.views([path], rig.now)[path]
    return view


def announcements(rig):
    return [event.text for _, event in reversed(rig.journal.events.latest_of(0, None, 100))]


def test_a_spent_budget_starts_nothing_until_the_month_ends_whatever_restarts():
    rig = Rig(f"[{queue(budget_gpu='1h')}, {{name: other}}]", nodes=[("n1", 8)])
    rig.submit("sleep 1000", gpu=2, count=3)
    rig.wait(900)
    assert left(rig, "root.q").left == 0.5
    rig.wait(1000)
    assert rig.running == ["job-1.1.1"], "what runs is left to finish"
    spent = (
        "queue root.q has spent its budget of 1 GPU-hours for this month;"
        " it renews at 1970-02-01 00:00 UTC"
    )
    for actor in ("core", "shim"):
        rig.restart(actor)
        rig.wait(1000)
        assert (rig.running, rig.why(1)) == ([], spent)
    *_, estimate = look_ahead(rig.machines["core"].partition, "job-1", rig.now)
    assert estimate.start == left(rig, "root.q").renews == FEBRUARY

    rig.submit("sleep 1")
    rig.submit("sleep 1", gpu=1, queue="other")
    rig.wait(5)
    assert (rig.job(2).state, rig.job(3).state) == ("succeeded", "succeeded")
    rig.now = FEBRUARY - 2
    rig.wait(1)
    assert rig.running == []
    rig.wait(2)
    assert rig.running == ["job-1.2.1"]
    assert announcements(rig) == [spent]


def test_a_parents_budget_is_shared_by_all_below_it():
    team = queue("team", "queues: [{name: a}, {name: b}]", budget_cpu="100s")
    rig = Rig(f"[{team}]")
    rig.submit("sleep 60", queue="root.team.a", count=2, max_running=1)
    rig.submit("sleep 60", queue="root.team.b", count=2, max_running=1)
    rig.wait(500)
    assert sorted(rig.backend.starts) == ["job-1.0.1", "job-2.0.1"]
    assert rig.shim.state.budgets.views(["root.team.a"], rig.now) == {}


def test_each_dynamic_queue_has_the_budget_of_its_template_even_after_it_has_gone():
    users = "{name: u, parent: true, childtemplate: {properties: {raykorn.budget.cpu: 10s}}}"
    rig = Rig()
    rules = "placementrules: [{name: provided, create: true}],"
    rig.shim.reload(ReloadRequest("apply", partition_config(f"[{users}]", rules), ""))
    for name in ("ines", "ines", "omar"):
        rig.submit("sleep 20", queue=f"root.u.{name}", by=Requester(name))
        rig.wait(30)
    assert [rig.job(number).state for number in (1, 2, 3)] == ["succeeded", "pending", "succeeded"]


def test_a_new_budget_counts_earlier_use_and_a_raised_one_takes_effect_at_once():
    rig = Rig()
    rig.submit("sleep 100", cpu=2, count=3)
    rig.wait(50)
    for budget, running in (("90s", []), ("0", []), ("1h", ["job-1.1.1"])):
        config = partition_config(f"[{queue(budget_cpu=budget)}]")
        rig.shim.reload(ReloadRequest("apply", config, budget, "root"))
        rig.turn("shim")
        rig.wait(60)
        assert rig.running == running
    assert [entry[:2] for entry in rig.admin_log()] == [("root", "config apply")] * 3


@pytest.mark.parametrize(("period", "seconds", "unit"), [("1h", 3600, 60), ("7d", 604800, 3600)])
def test_a_sliding_budget_renews_when_it_said_that_it_would(period, seconds, unit):
    rig = Rig(f"[{queue(budget_cpu='10m', budget_period=period)}]")
    rig.submit("sleep 900", count=2, max_running=1)
    rig.wait(1000)
    renews = left(rig, "root.q").renews
    # By then, 5 of its 15 minutes must have left the period.
    assert 1300 + seconds <= renews <= 1300 + seconds + unit
    rig.now = renews - 2
    rig.wait(1)
    assert rig.running == []
    rig.wait(2)
    assert rig.running == ["job-1.1.1"]


def test_short_tasks_that_are_queued_on_a_node_stop_with_the_budget():
    rig = Rig(f"[{queue(budget_cpu='1s')}]")
    rig.submit("sleep 0.01", count=200)
    rig.wait(60)
    assert rig.messages(m.Successors)
    assert 100 <= len(rig.backend.starts) <= 104


def test_a_nominee_whose_budget_runs_out_while_its_victim_stops_does_not_start():
    owner = queue("owner", "resources: {guaranteed: {vcore: 2}}", budget_cpu="5s")
    rig = Rig(f"[{{name: q}}, {owner}]")
    rig.submit("sleep 100 stubborn", grace=10)
    rig.submit("sleep 100", queue="owner", count=2)
    rig.wait(30)
    assert rig.running == ["job-1.0.2", "job-2.0.1"]


@pytest.mark.parametrize("seed", range(8))
def test_what_is_left_agrees_with_the_usage_report(seed, monkeypatch):
    random = Random(seed)
    rig = Rig(f"[{queue(budget_cpu='9h', budget_period='5m')}]", nodes=[("n1", 8)], checked=False)
    monkeypatch.setattr("time.time", lambda: rig.now)
    for _ in range(25):
        rig.submit(f"sleep {random.uniform(0, 400)}", cpu=random.choice([0.5, 1, 3]))
        rig.wait(random.uniform(1, 60))
        if random.random() < 0.1:
            rig.restart("shim")
        (reported,) = usage(rig.journal, rig.now - 300, rig.now, [])
        assert left(rig, "root.q").used == pytest.approx(reported.hours["vcore"], abs=1e-6)
