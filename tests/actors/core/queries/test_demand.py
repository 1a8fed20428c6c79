"""What an autoscaler is asked for."""

from raykorn.actors.core.queries.demand import wanted
from raykorn.protocol import messages as m
from tests.actors.core.harness import Harness, amounts


def cpus(core):
    return sum(d.resources["vcore"] * d.count for d in wanted(core.partition)) / 1000


def test_the_autoscaler_is_asked_only_for_what_quotas_would_let_run():
    queues = "[{name: p, resources: {max: {vcore: 7}}, queues: [{name: q}, {name: r}]}]"
    core = Harness(queues)
    core.node("n1", cpu=3)
    core.send(m.SetForeign("other", "n1", amounts(1)))
    for app in "qr":
        core.app(app, f"root.p.{app}")
        core.send(*(m.Ask(f"{app}{n}", app, amounts(1)) for n in range(10)))
    assert (len(core.placed), cpus(core)) == (2, 7 + 1)
    core.node("n2", cpu=8)
    assert (len(core.placed), wanted(core.partition)) == (7, [])


def test_a_limit_on_running_jobs_bounds_the_demand_too():
    core = Harness("[{name: q, maxapplications: 2}]")
    for app in "abc":
        core.app(app)
        core.send(m.AskGang([m.Ask(f"{app}{n}", app, amounts(2)) for n in range(2)]))
    assert cpus(core) == 8


def test_one_large_job_does_not_hide_a_gang_whose_demands_are_named():
    core = Harness()
    core.node("n1", cpu=1)
    for app in "ab":
        core.app(app)
    core.send(*(m.Ask(f"a{n}", "a", amounts(1)) for n in range(1500)))
    core.gang("b1", "b2", cpu=2)
    assert wanted(core.partition) == [
        m.Demand(amounts(1), 1000, {}),
        m.Demand(amounts(2), 2, {}, gang="b1"),
        m.Demand(amounts(1), 1, {}, running=True),
    ]


def test_the_bound_on_demand_counts_each_member_of_a_gang():
    core = Harness()
    core.app("a")
    for gang in range(10):
        core.gang(*(f"a{gang}.{n}" for n in range(256)))
    assert cpus(core) == 4 * 256
