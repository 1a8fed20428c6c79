"""API server faults. `kube` checks that the audit is clean and no node was overcommitted."""

import random
import threading
from contextlib import suppress

import pytest

from tests.cluster.backends.kubernetes.control_plane import Refused
from tests.cluster.backends.kubernetes.harness import configure
from tests.cluster.backends.kubernetes.kubelet import ENDS
from tests.cluster.backends.kubernetes.manifests import claim, gang, mounts, storage_class, volume
from tests.cluster.backends.kubernetes.proxy import LOST
from tests.cluster.live import Cluster
from tests.support import eventually

pytestmark = pytest.mark.ray

LEASE = "/apis/coordination.k8s.io/v1/namespaces/yunikorn/leases/raykorn-yunikorn"


@pytest.fixture(scope="session")
def kubeconfig(plane, proxy):
    token = plane.folder / "token"
    token.write_text(plane.service_account_token())
    return plane.kubeconfig("proxied", {"tokenFile": str(token)}, proxy.url)


def assert_capacity(kube, capacity):
    """Exactly this many pods fit, so no capacity has leaked and none is counted twice."""
    for number in range(capacity + 1):
        kube.add(f"fill-{number:02}", app="fill")
    assert kube.reason(f"fill-{capacity:02}")["reason"] == "Unschedulable"
    eventually(lambda: len(kube.placed("fill-")) == capacity)


@pytest.mark.long
def test_pods_deleted_and_made_again_at_random_moments_leak_nothing(kube):
    kube.add_nodes(3, cpu=2)
    rng = random.Random(7)
    changes = 0
    while changes < 400 or len(kube.kubelet.bound) <= 10:  # a slow scheduler gets more chances
        changes += 1
        assert changes < 10_000, "hardly any pod was bound"
        name, app = f"p{rng.randrange(10)}", rng.choice(("a", "b", "gang"))
        with suppress(Refused):  # it exists already, or no longer
            if rng.random() < 0.55:
                kube.add(name, app=app, annotations=gang("all", all=2) if app == "gang" else {})
            else:
                kube.delete(name)
    for name in kube.pods("p"):
        with suppress(Refused):
            kube.delete(name)
    eventually(lambda: not kube.pods())
    assert_capacity(kube, 6)


def test_a_bind_that_was_meant_for_a_pod_never_hits_a_later_pod_of_that_name(kube, proxy):
    kube.add_nodes(1)
    replaced = threading.Event()  # the proxy holds the bind's second try until then
    proxy.injected += [("/binding", 429), ("/binding", replaced)]
    kube.add("twin")
    eventually(lambda: not proxy.injected)
    kube.delete("twin")
    kube.add("twin", cpu=5)
    replaced.set()
    eventually(lambda: sum(f"{kube.url('twin')}/binding" in one for one in proxy.requests) == 2)
    assert kube.reason("twin")["reason"] == "Unschedulable"


@pytest.mark.parametrize("reply", [429, 500, 409, LOST])
def test_a_bind_or_a_placeholder_gets_through_a_bad_reply(kube, proxy, reply):
    kube.add_nodes(1, cpu=2)
    proxy.injected.append(("/binding", reply))
    if reply != 409:  # which, for a creation, would mean that the placeholder exists
        proxy.injected.append(("POST .*/pods$", reply))
    kube.add("first", annotations=gang("all", all=2))
    eventually(lambda: kube.placed("first"))
    assert (proxy.injected, len(kube.placed("tg-"))) == ([], 1)
    # A creation that is tried again can bring back a placeholder that "first" has just replaced.
    eventually(lambda: len(kube.pods()) == 2)


def test_what_a_watch_missed_is_found_by_listing_again(kube, proxy):
    kube.add_nodes(1, cpu=1)
    kube.add("old")
    eventually(lambda: kube.placed("old"))
    proxy.drops_pod_events = True
    kube.delete("old")
    eventually(lambda: not kube.pods())
    kube.add("old", app="successor")
    proxy.drops_pod_events = False
    kube.add("nudge", cpu=9)
    eventually(lambda: kube.placed("old"))


@pytest.mark.parametrize(
    ("actor", "lost_request"),
    [
        ("shim", "/binding"),
        pytest.param("shim", "PATCH .*/persistentvolumes/", marks=pytest.mark.long),
        *(
            pytest.param(name, "/binding", marks=pytest.mark.long)
            for name in ("core", "dispatcher")
        ),
    ],
)
def test_an_actor_killed_between_a_volumes_bind_and_its_pods_leaks_nothing(
    kube, proxy, actor, lost_request
):
    name, nodes = kube.namespace, kube.add_nodes(2, cpu=2)
    data = claim("data", name)
    kube.create(storage_class(name), data)
    volumes = [
        kube.create(volume(node, name, on=("kubernetes.io/hostname", node))) for node in nodes
    ]
    killed = threading.Event()  # the proxy holds the request until then
    proxy.injected.append((lost_request, killed))
    kube.add("user", volumes=mounts("data"))
    eventually(lambda: not proxy.injected)
    assert (bool(kube.get(data)["spec"].get("volumeName")), kube.placed()) == (
        lost_request == "/binding",
        {},
    )
    kube.cluster.kill(actor)
    if actor == "shim":  # its successor finishes the work before the old request arrives
        eventually(kube.placed)
    killed.set()

    node = eventually(kube.placed)["user"]
    assert kube.get(data)["spec"]["volumeName"] == node
    assert_capacity(kube, 3)
    assert [one["metadata"]["name"] for one in volumes if "claimRef" in kube.get(one)["spec"]] == [
        node
    ]


def test_a_volume_that_may_not_be_changed_gives_the_allocation_back(kube, proxy):
    name = kube.namespace
    kube.add_nodes(1, cpu=1)
    kube.create(storage_class(name), claim("data", name), volume(name, name))
    proxy.injected.append(("PATCH .*/persistentvolumes/", 403))
    kube.add("user", volumes=mounts("data"))
    assert "403" in eventually(lambda: kube.events("user").get("PodVolumesBindFailure"))
    kube.add("other")
    assert list(eventually(kube.placed)) == ["other"]


@pytest.mark.long
def test_a_token_that_has_expired_is_read_again(kube, proxy):
    kube.add_nodes(1)
    file = kube.plane.folder / "token"
    old = file.read_text()
    file.write_text(kube.plane.service_account_token())
    proxy.expired.add(old)
    kube.add("first", annotations=gang("all", all=2))
    eventually(lambda: kube.placed("first"))


@pytest.mark.long
def test_work_goes_on_after_the_api_server_restarts(kube):
    kube.add_nodes(2, cpu=2)
    for number in range(30):
        kube.add(f"p{number}", annotations={ENDS: "Succeeded"})
    kube.add("first", app="gang", annotations=gang("all", all=3) | {ENDS: "Succeeded"})
    kube.plane.kill("kube-apiserver")
    kube.plane.start_api_server()
    eventually(
        lambda: {found["status"]["phase"] for found in kube.pods().values()} == {"Succeeded"}
    )
    assert_capacity(kube, 4)


@pytest.mark.long
@pytest.mark.two_clusters
def test_a_standby_binds_nothing_and_then_takes_over_from_the_api_server_alone(kube, tmp_path):
    kube.add_nodes(1, cpu=3)
    kube.add("plain", app="plain")
    kube.add("first", annotations=gang("all", all=3))
    eventually(lambda: len(kube.placed()) == 3 and len(kube.pods()) == 5)
    before, leader = kube.placed(), kube.cluster
    holder = kube.plane.call("GET", LEASE)["spec"]["holderIdentity"]
    with Cluster(tmp_path) as standby:
        configure(
            standby, kube.plane.kubeconfig("standby", {"token": kube.plane.service_account_token()})
        )
        standby.up()
        assert "standing by" in standby.run("status").stdout
        assert (standby.get("/jobs"), kube.placed()) == ([], before)

        leader.run("down")
        kube.cluster = standby
        eventually(lambda: len(standby.get("/jobs")) == 2)
        assert kube.plane.call("GET", LEASE)["spec"]["holderIdentity"] not in ("", holder)
        kube.check()
        assert kube.placed() == before
        kube.finish("plain")
        eventually(lambda: kube.placed("first"))
    kube.cluster = leader
    leader.up()
