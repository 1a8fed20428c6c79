"""Binding claims that wait for their first pod, whatever comes between the steps."""

from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from raykorn.actors.shim.pods import machine
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import contract
from raykorn.protocol.kubernetes import objects as o
from raykorn.protocol.kubernetes import storage as s
from tests.actors.shim.fake_api_server import FakeApiServer
from tests.actors.shim.pod_workloads import (
    CLOUD,
    LOCAL,
    attach_limit,
    local_volume,
    node,
    pod,
    unbound_claim,
    using,
)


def user(name, *claims, **fields):
    return pod(
        name, name, cpu=1, volumes=[one for claim in claims for one in using(claim)], **fields
    )


def failures(rig):
    return [one.note for one in rig.sent(k.RecordEvent) if one.reason == "PodVolumesBindFailure"]


def assert_all_agree(api):
    shim, core = api.rig.shim.audit_snapshot(), api.rig.core.audit_snapshot()
    assert (shim.attempts, core.violations) == (core.attempts, [])
    assert Counter(filter(None, core.attempts.values())) == api.pods_on_each_node()


def test_a_pod_with_two_claims_takes_a_node_that_has_a_volume_for_each(pod_rig):
    volumes = [local_volume("a1", "a"), local_volume("b1", "b", "5Gi"), local_volume("b2", "b")]
    claims = [unbound_claim("large", size="2Gi"), unbound_claim("small")]
    api = FakeApiServer(pod_rig, node("a", 8), node("b"), LOCAL, *volumes, *claims)
    api.add(user("p", "large", "small"))
    assert api.placed == {"p": "b"}
    assert [api.objects[name].spec.volume_name for name in ("large", "small")] == ["b1", "b2"]


def test_pods_that_share_a_claim_follow_the_first_to_its_volume(pod_rig):
    api = FakeApiServer(pod_rig, node("a", 2), node("b", 2), CLOUD, unbound_claim("c", "cloud"))
    api.add(*(user(f"p{n}", "c") for n in range(3)))
    assert list(api.pods_on_each_node().items()) == [(api.node_of_volume("c"), 2)]
    assert failures(pod_rig) == []


def test_a_shared_volume_counts_once_toward_an_attach_limit(pod_rig):
    claims = [unbound_claim(name, "cloud") for name in "cd"]
    api = FakeApiServer(pod_rig, node("a", 8), attach_limit("a", 1), CLOUD, *claims)
    api.add(user("p0", "c"), user("p1", "c"))
    api.add(user("q", "d"))
    assert sorted(api.placed) == ["p0", "p1"]
    api.delete("p0")
    assert sorted(api.placed) == ["p1"]
    api.delete("p1")
    assert sorted(api.placed) == ["q"]


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        (lambda api: api.wait(600), "were not bound within 10m"),
        (lambda api: api.delete("c"), "claim ns/c has been deleted"),
        (lambda api: api.add(unbound_claim("c", "cloud")), "no volume could be provisioned"),
    ],
)
def test_a_bind_that_fails_gives_its_allocation_to_another_pod(pod_rig, mishap, cause):
    api = FakeApiServer(pod_rig, node("a"), CLOUD, unbound_claim("c", "cloud"))
    api.provisions = False
    api.add(user("p", "c"))
    api.add(user("other"))
    assert api.placed == {}
    mishap(api)
    (note,) = failures(pod_rig)
    assert (cause in note, api.placed) == (True, {"other": "a"})
    assert_all_agree(api)


def test_a_pod_that_is_evicted_while_it_waits_for_its_volume_is_not_deleted(pod_rig):
    api = FakeApiServer(pod_rig, node("a"), CLOUD, unbound_claim("c", "cloud"))
    api.provisions = False
    api.add(user("p", "c"))
    api.add(user("owner", labels={contract.QUEUE: "root.owner"}))
    api.wait(3)
    assert (api.placed, "p" in api.objects) == ({"owner": "a"}, True)


def test_a_volume_that_another_takes_first_is_replaced_by_the_next(pod_rig):
    volumes = [local_volume("v1", "a"), local_volume("v2", "a")]
    api = FakeApiServer(pod_rig, node("a"), LOCAL, *volumes, unbound_claim("c"), user("p", "c"))
    while not pod_rig.sent(k.ReserveVolume):
        api.show_events()
    taken = replace(volumes[0].spec, claim_ref=s.ClaimRef("elsewhere", "theirs", "uid"))
    api.add(replace(volumes[0], spec=taken))
    assert (api.placed, api.objects["c"].spec.volume_name) == ({"p": "a"}, "v2")


@pytest.mark.parametrize("seed", range(12))
def test_whenever_actors_restart_every_pod_ends_up_beside_its_own_volume(
    pod_rig, seed, monkeypatch
):
    monkeypatch.setattr(machine, "STEPS_PER_TURN", 5)
    random, names = Random(seed), ["a", "b", "c"]
    volumes = [local_volume(f"{name}{n}", name) for name in names for n in range(2)]
    nodes = [*(node(name, 6) for name in names), *(attach_limit(name, 4) for name in names)]
    api = FakeApiServer(pod_rig, *nodes, LOCAL, CLOUD, *volumes)
    waiting = [(f"p{n}", "local" if n < 6 else "cloud") for n in range(10)]
    random.shuffle(waiting)
    for _ in range(400):
        chance = random.random()
        if chance < 0.05 and waiting:
            name, storage_class = waiting.pop()
            api.create(unbound_claim(f"of {name}", storage_class), user(name, f"of {name}"))
        elif chance < 0.06:
            api.restart_shim()
        elif chance < 0.08:
            pod_rig.restart_core()
        elif chance < 0.18:
            api.serve(1)
        elif chance < 0.23:
            api.run_volume_controller()
        else:
            api.show_events()
        assert max(api.pods_on_each_node().values(), default=0) <= 4
    api.wait(30)

    assert_all_agree(api)
    for name, where in api.placed.items():
        assert api.node_of_volume(f"of {name}") == where
    reserved = [one.claim for one in api.all(s.Volume) if one.claim]
    assert len(reserved) == len(set(reserved)) == len(api.placed)
    assert api.placed
    # A pod may wait only because each node with a free volume has attached all that it can.
    free_on = {one.path[0] for one in api.all(s.Volume) if not one.claim}
    if len(api.placed) < len(api.all(o.Pod)):
        assert {api.pods_on_each_node()[name] for name in free_on} == {4}
