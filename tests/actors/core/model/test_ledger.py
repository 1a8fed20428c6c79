"""A trial moves the same numbers as a lasting change, and always moves them back."""

import pytest

from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.queries.invariants import violations
from raykorn.protocol import messages as m
from raykorn.protocol.resources import nonzero
from tests.actors.core.harness import Harness, amounts, queue


@pytest.fixture
def core():
    """a-1 and a-2 run on n1, a-big waits, and n2 is empty."""
    limits = "limits: [{users: [ines], maxresources: {vcore: 20}}]"
    core = Harness(f"[{queue(more=limits, fairshare_halflife='1h')}]")
    core.node("n1", {"rack": "x"}, cpu=4, gpu=2)
    core.app("a")
    core.ask("a-1", "a-2", gpu=0.5, tags=("web",))
    core.ask("a-big", cpu=5, gpu=1)
    core.node("n2", cpu=4)
    return core


def usage(core):
    nodes, app = core.state.nodes, core.state.apps["a"]
    return {
        "nodes": [(n.name, nonzero(n.free), nonzero(n.gpu_use)) for n in nodes],
        "sums": [nonzero(used) for used in app.usage_sums],
        "requests": [(r.key, r.node, r.devices) for r in app.requests.values()],
        "tags": {tag: dict(counts) for tag, counts in nodes.topology._by_node.items()},
    }


def change_everything(core, trial):
    requests, (n1, n2) = core.state.requests, core.state.nodes.by_name.values()
    trial.release([requests["a-1"]])
    trial.vacate([requests["a-2"]])
    trial.place(requests["a-big"], n1)
    trial.occupy(n2, Shape(amounts(4), tags=("db",)), (), with_tags=True)
    trial.reorder(n2)


def test_a_trial_is_seen_by_the_node_the_quotas_and_the_meters(core):
    app, node = core.state.apps["a"], core.state.nodes.by_name["n1"]
    with core.state.ledger.trial() as trial:
        trial.release([core.state.requests["a-1"]])
        assert (node.free["vcore"], node.gpu_use[0]) == (3000, 500)
        assert {one.used["vcore"] for one in (app, *app.quotas, *app.meters)} == {1000}
        assert (len(app.quotas), len(app.meters)) == (3, 1)
        assert trial.place(core.state.requests["a-big"], node) == (1,)
        assert (node.free["vcore"], core.used()) == (-2000, 6)


def test_a_trial_is_undone_when_it_ends(core):
    before = usage(core)
    with core.state.ledger.trial() as trial:
        change_everything(core, trial)
        assert [name for name in before if usage(core)[name] == before[name]] == ["requests"]
    assert usage(core) == before


def test_a_trial_is_undone_when_it_raises(core):
    def fail_midway():
        with core.state.ledger.trial() as trial:
            change_everything(core, trial)
            raise KeyError

    before = usage(core)
    with pytest.raises(KeyError):
        fail_midway()
    assert usage(core) == before


def test_an_inner_trial_undoes_only_its_own_changes(core):
    ledger, requests = core.state.ledger, core.state.requests
    with ledger.trial() as outer:
        outer.release([requests["a-1"]])
        with ledger.trial() as inner:
            inner.release([requests["a-2"]])
            assert core.used() == 0
        assert core.used() == 1
    assert core.used() == 2


def test_a_release_that_was_restored_is_not_undone_twice(core):
    with core.state.ledger.trial() as trial:
        trial.release([core.state.requests["a-1"]])
        trial.restore([core.state.requests["a-1"]])
        assert core.used() == 2
    assert core.used() == 2


def test_a_lasting_change_that_is_made_during_a_trial_stays(core):
    with core.state.ledger.trial() as trial:
        trial.release([core.state.requests["a-1"]])
        core.partition.handle(m.Release("a-2"), core.now)
    assert (core.used(), violations(core.partition)) == (1, [])
