"""`NodePoller`, on Ray's answers as a test sets them."""

from types import SimpleNamespace

import pytest

from raykorn.cluster.backends.ray import groups
from raykorn.cluster.backends.ray.node_poller import NodePoller
from raykorn.cluster.node import private
from raykorn.protocol.resources import CPU

OUR_JOB, THEIR_JOB = "01000000", "02000000"


def resources(cpus, *held):
    """As Ray shows a node that has so many CPUs, and these groups of one CPU each."""
    shown = {"CPU": cpus}
    for number, job in held:
        id = f"{number:028x}{job}"
        for part in (id, f"0_{id}"):
            shown |= {f"CPU_group_{part}": 1, f"bundle_group_{part}": 1000}
    return shown


@pytest.fixture
def ray(monkeypatch):
    ray = SimpleNamespace(total={}, free={}, draining={}, lookups=0, total_reads=0)

    def table_entry(id):
        ray.lookups += 1
        return {"name": "raykorn-c-shim-1" if id.endswith(OUR_JOB) else "theirs"}

    def total_resources():
        ray.total_reads += 1
        return ray.total

    def alive_nodes():
        return [private.RayNode(id, id, "", "", {"CPU": 8}, {}) for id in ray.total]

    monkeypatch.setattr(groups, "table_entry", table_entry)
    monkeypatch.setattr(private, "alive_nodes", alive_nodes)
    monkeypatch.setattr(private, "total_resources", total_resources)
    monkeypatch.setattr(private, "free_resources", lambda: ray.free)
    monkeypatch.setattr(private, "draining_nodes", lambda: ray.draining)
    return ray


def test_foreign_usage_holds_steady_while_our_groups_come_and_go(ray):
    poller, theirs, ours = NodePoller("c"), (0, THEIR_JOB), (1, OUR_JOB)

    def foreign(total, free):
        ray.total, ray.free = {"n": total}, {"n": free}
        (node,) = poller.poll().values()
        return node.foreign

    without, with_ours = resources(8, theirs), resources(8, theirs, ours)
    assert [
        foreign(without, resources(7, theirs)),
        foreign(without, resources(6, theirs)),  # Ray has taken its CPU, and does not show it yet
        foreign(without, resources(6, theirs, ours)),
        foreign(with_ours, resources(6, theirs, ours)),
        foreign(with_ours, resources(7, theirs)),  # it was removed between the two calls
        foreign(without, resources(7, theirs)),
    ] == [{CPU: 1000}] * 6
    busier = [foreign(without, resources(4, theirs)) for _ in range(2)]
    assert busier == [{CPU: 1000}, {CPU: 4000}]
    assert foreign(resources(8), resources(8)) == {}


def test_a_thousand_nodes_cost_a_lookup_for_each_job_and_none_while_nothing_changes(ray):
    for number in range(1000):
        held = (2 * number, OUR_JOB), (2 * number + 1, THEIR_JOB)
        ray.total[f"n{number}"], ray.free[f"n{number}"] = resources(8, *held), resources(6, *held)
    ray.draining = {"n7": 1234.5}
    poller = NodePoller("c")
    for _ in range(3):
        nodes = poller.poll().values()
    assert (ray.lookups, ray.total_reads) == (2, 1)
    assert [node.foreign for node in nodes] == [{CPU: 1000}] * 1000
    assert [node.drain_deadline for node in nodes if node.draining] == [1234.5]
