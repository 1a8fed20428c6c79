"""Input and restarts that come in the middle of the pod shim's rounds, and the index of rules."""

from collections import Counter
from contextlib import closing
from random import Random

import pytest

from raykorn.actors.shim.pods import inter_pod, machine, reconciler
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import objects as o
from raykorn.protocol.kubernetes import storage as s
from tests.actors.shim.pod_rig import NAMESPACE, PodRig
from tests.actors.shim.pod_workloads import (
    HOST,
    REQUIRED,
    avoiding,
    bound,
    claim,
    created_placeholders,
    gang_member,
    node,
    pod,
    using,
    waiting,
)

CPUS = 4


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(machine, "STEPS_PER_TURN", 3)
    rig = PodRig()
    with closing(rig.journal):
        yield rig


@pytest.mark.parametrize("seed", range(8))
def test_whenever_actors_restart_no_node_is_overfilled_and_all_agree_in_the_end(rig, seed):
    random, nodes = Random(seed), [node(f"n{i}", CPUS) for i in range(3)]
    pods = {f"old{i}": pod(f"old{i}", cpu=1, nodeName=f"n{i % 3}") for i in range(9)}

    def carry_out_binds():
        binds, rig.commands = rig.sent(k.Bind), []
        for bind in binds:
            name = bind.pod.metadata.name
            if name in pods and not pods[name].spec.node_name:
                pods[name] = bound(pods[name], bind.node)
                assert Counter(one.spec.node_name for one in pods.values())[bind.node] <= CPUS
                yield k.Changed(pods[name])

    rig.start_shim(*nodes, *pods.values())
    for step in range(300):
        events, chance = list(carry_out_binds()), random.random()
        if chance < 0.15:
            pods[f"p{step}"] = pod(f"p{step}", f"app{step % 4}", cpu=1)
            events.append(k.Changed(pods[f"p{step}"]))
        elif chance < 0.25 and pods:
            events.append(k.Deleted(pods.pop(random.choice(list(pods)))))
        elif chance < 0.27:
            events.append(k.Changed(o.Namespace(o.Metadata("ns", labels={"step": str(step)}))))
        elif chance < 0.29:
            rig.restart_core()
        elif chance < 0.30:
            rig.restart_manager()
        elif chance < 0.31:
            rig.replace_shim()
            events = [k.Listing([NAMESPACE, *nodes, *pods.values()])]
        rig.turn(*events)
    for _ in range(3):
        rig.wait(1)
        rig.send(*carry_out_binds())

    shim, core = rig.shim.audit_snapshot(), rig.core.audit_snapshot()
    assert (shim.attempts, shim.foreign, core.violations) == (core.attempts, core.foreign, [])
    assert sorted(shim.attempts.values()) == sorted(one.spec.node_name for one in pods.values())
    assert len(shim.processes) == min(len(pods), CPUS * len(nodes))


def test_a_node_that_comes_is_not_given_away_before_its_pods_are_counted(rig):
    others = [pod(f"f{i}", cpu=1, nodeName="n", schedulerName="other") for i in range(20)]
    rig.start_shim(*others, pod("ours", cpu=1))
    rig.send(k.Changed(node("n", 20)))
    assert rig.sent(k.Bind) == []
    rig.send(k.Deleted(others[0]))
    assert len(rig.sent(k.Bind)) == 1


def test_a_cancel_that_comes_during_recovery_deletes_every_pod(rig):
    rig.start_shim(*waiting(10))
    rig.replace_shim()
    rig.turn(k.Listing([NAMESPACE, *waiting(10)]))
    assert not rig.shim.leading
    rig.shim.cancel(1, None, "ines")
    rig.settle()
    assert len(rig.sent(k.Delete)) == 10


def test_a_new_manager_deletes_only_the_orphan_though_its_snapshot_takes_many_turns(rig):
    rig.start_shim(*(gang_member(f"g{i}", 5, f"gang{i}") for i in range(4)))
    placeholders, rig.commands = created_placeholders(rig), []
    rig.restart_manager(*placeholders[1:], pod("orphan"))
    rig.settle()
    assert rig.sent(k.Delete) == [k.Delete("ns/orphan", "orphan", is_orphan=True)]
    assert [create.name for create in rig.sent(k.Create)] == [placeholders[0].path]


@pytest.mark.parametrize("last", range(3))
def test_a_pod_is_bound_when_the_last_of_its_namespace_claim_and_volume_comes(rig, last):
    needed = [o.Namespace(o.Metadata("ns")), claim("c", "v"), s.Volume(o.Metadata("v"))]
    rig.start_shim(node("n", 2))
    rig.send(k.Deleted(NAMESPACE), k.Changed(pod("p", volumes=using("c"))))
    rig.send(*(k.Changed(one) for one in needed if one is not needed[last]))
    assert rig.sent(k.Bind) == []
    rig.send(k.Changed(needed[last]))
    assert len(rig.sent(k.Bind)) == 1


def test_a_long_backlog_is_explained_again_at_a_bounded_rate(rig, monkeypatch):
    monkeypatch.setattr(reconciler, "EXPLAINED_AT_ONCE", 2)
    rig.start_shim(node("n"), *waiting(40))
    rig.wait(20)
    assert len(rig.sent(k.SetUnscheduled)) == 40
    rig.wait(1)
    assert len(rig.sent(k.SetUnscheduled)) == 80


@pytest.mark.parametrize("seed", range(8))
def test_the_index_finds_the_same_rules_as_trying_every_pair(rig, seed):
    random = Random(seed)

    def labels():
        return {key: random.choice("123") for key in random.sample("abc", random.randrange(3))}

    def selector():
        operator = random.choice(["In", "NotIn", "Exists", "DoesNotExist"])
        rule = {"key": random.choice("abc"), "operator": operator, "values": ["1", "2"]}
        return random.choice([None, {"matchLabels": labels()}, {"matchExpressions": [rule]}])

    def affinity():
        where = [{}, {"namespaces": ["x", "y"]}, {"namespaceSelector": selector()}]
        term = {"topologyKey": HOST, "labelSelector": selector(), **random.choice(where)}
        return {random.choice(["podAffinity", "podAntiAffinity"]): {REQUIRED: [term]}}

    namespaces, pods = {name: labels() for name in "xyz"}, {}
    rig.start_shim(*(o.Namespace(o.Metadata(name, labels=namespaces[name])) for name in "xyz"))
    for step in range(30):
        name = random.choice("xyz")
        if step % 10 == 9:
            namespaces[name] = labels()
            rig.send(k.Changed(o.Namespace(o.Metadata(name, labels=namespaces[name]))))
        uid = f"{name}{random.randrange(6)}"
        pods[uid] = pod(uid, labels=labels(), namespace=name, affinity=affinity())
        rig.send(k.Changed(pods[uid]))

    targets = {target for one in pods.values() for target in inter_pod._targets(one)}
    for uid, one in pods.items():
        ask = rig.shim.state.managed[uid].ask
        avoided = {rule.tag for rule in ask.filter.avoid}
        for target in targets:
            tags = avoided if target.anti_affinity_topology else ask.tags
            assert (target.tag in tags) == target.includes(one, namespaces[one.metadata.namespace])


def test_nothing_is_left_in_the_indexes_once_the_pods_have_gone(rig):
    pods = [pod(f"p{i}", affinity=avoiding(set=str(i)), volumes=using("c")) for i in range(5)]
    rig.start_shim(*pods)
    rules = rig.shim.reconciler.rules
    assert (len(rules._rules), len(rig.shim.state.pods_with) > 0) == (10, True)
    rig.send(*map(k.Deleted, pods))
    rig.wait(inter_pod.KEEP_UNUSED_FOR)
    assert (rules._rules, len(rules._rules_under), len(rig.shim.state.pods_with)) == ({}, 0, 0)
