"""After each of these `audit` is clean, and no node was ever overcommitted: `bed` checks both."""

import os
import random
import signal
from contextlib import suppress

import pytest

from raykorn.actors.runtime.actor import Failpoint
from raykorn.cluster.launch.backends import FOR_PODS
from raykorn.cluster.launch.failpoints import set_failpoint
from tests.cluster.kubernetes.bed import Y, configure, gang
from tests.cluster.kubernetes.kubelet import ENDS
from tests.cluster.kubernetes.plane import Refused
from tests.cluster.kubernetes.proxy import LOST, Proxy
from tests.cluster.live import Cluster, eventually

pytestmark = pytest.mark.ray

LEASE = "/apis/coordination.k8s.io/v1/namespaces/yunikorn/leases/raykorn-yunikorn"


@pytest.fixture(scope="module")
def proxy(plane):
    with Proxy(plane) as proxy:
        yield proxy
        proxy.shutdown()


@pytest.fixture(scope="module")
def kubeconfig(plane, proxy):
    (token := plane.folder / "token").write_text(plane.raykorns_token())
    return plane.kubeconfig("raykorn", {"tokenFile": str(token)}, proxy.url)


def fills_up(bed, room):
    """No room has leaked, and none is counted twice."""
    for number in range(room + 1):
        bed.add(f"fill-{number:02}", app="fill")
    assert bed.reason(f"fill-{room:02}")["reason"] == "Unschedulable"
    eventually(lambda: len(bed.placed("fill-")) == room)


def test_pods_deleted_and_made_again_at_random_moments_leak_nothing(bed):
    bed.add_nodes(3, cpu=2)
    rng = random.Random(7)
    for _ in range(400):
        name, app = f"p{rng.randrange(10)}", rng.choice(("a", "b", "gang"))
        with suppress(Refused):  # it exists already, or no longer
            if rng.random() < 0.55:
                bed.add(name, app=app, notes=gang("all", all=2) if app == "gang" else {})
            else:
                bed.delete(name)
    assert len(bed.kubelet.bound) > 10
    for name in bed.pods("p"):
        with suppress(Refused):
            bed.delete(name)
    eventually(lambda: not bed.pods())
    fills_up(bed, 6)


def test_a_bind_that_was_meant_for_a_pod_never_hits_its_namesake(bed, proxy):
    bed.add_nodes(1)
    proxy.injected += [("/binding", 429)]
    bed.add("twin")
    eventually(lambda: not proxy.injected)
    bed.delete("twin")
    bed.add("twin", cpu=5)
    eventually(lambda: sum(f"{bed.url('twin')}/binding" in one for one in proxy.requests) == 2)
    assert bed.reason("twin")["reason"] == "Unschedulable"


@pytest.mark.parametrize("reply", [429, 500, 409, LOST])
def test_a_bind_or_a_placeholder_gets_through_a_bad_reply(bed, proxy, reply):
    bed.add_nodes(1, cpu=2)
    proxy.injected += [("/binding", reply)] + [("POST .*/pods$", reply)] * (reply != 409)
    bed.add("first", notes=gang("all", all=2))
    eventually(lambda: bed.placed("first"))
    assert (proxy.injected, len(bed.placed("tg-")), len(bed.pods())) == ([], 1, 2)


def test_what_a_watch_missed_is_found_by_listing_again(bed, proxy):
    bed.add_nodes(1, cpu=1)
    bed.add("old")
    eventually(lambda: bed.placed("old"))
    proxy.deaf = True
    bed.delete("old")
    eventually(lambda: not bed.pods())
    bed.add("old", app="successor")
    proxy.deaf = False
    bed.add("nudge", cpu=9)
    eventually(lambda: bed.placed("old"))


def test_a_token_that_has_expired_is_read_again(bed, proxy):
    bed.add_nodes(1)
    old = (file := bed.plane.folder / "token").read_text()
    file.write_text(bed.plane.raykorns_token())
    proxy.expired.add(old)
    bed.add("first", notes=gang("all", all=2))
    eventually(lambda: bed.placed("first"))


@pytest.mark.parametrize("kind", FOR_PODS, ids=lambda kind: kind.name)
def test_an_actor_killed_mid_gang_and_again_mid_start_leaves_no_placeholder(bed, kind):
    cluster = bed.cluster
    bed.add_nodes(1, cpu=2)
    bed.add("m0", notes=gang("all", all=4))
    eventually(lambda: len(bed.pods("tg-")) == 4 and len(bed.placed("tg-")) == 2)
    held = {found["metadata"]["uid"] for found in bed.pods("tg-").values()}
    set_failpoint(cluster.state.failpoints, kind.name, Failpoint(kind.steps[-1], "kill"))
    os.kill((before := cluster.actor(kind.name))["pid"], signal.SIGKILL)
    bed.add_nodes(1, cpu=2)
    assert eventually(lambda: cluster.replaced(before))["epoch"] >= before["epoch"] + 2
    eventually(lambda: bed.placed("m0") and len(bed.placed("tg-")) == 3)
    assert {found["metadata"]["uid"] for found in bed.pods("tg-").values()} < held

    for number in (1, 2, 3):
        bed.add(f"m{number}", notes={f"{Y}task-group-name": "all"})
    cluster.kill(kind.name)  # while they take their placeholders' room
    eventually(lambda: len(bed.placed("m")) == 4 and not bed.pods("tg-"))


def test_work_goes_on_after_the_api_server_restarts(bed):
    bed.add_nodes(2, cpu=2)
    for number in range(30):
        bed.add(f"p{number}", notes={ENDS: "Succeeded"})
    bed.add("first", app="gang", notes=gang("all", all=3) | {ENDS: "Succeeded"})
    bed.plane.kill("kube-apiserver")
    bed.plane.start_api_server()
    eventually(lambda: {found["status"]["phase"] for found in bed.pods().values()} == {"Succeeded"})
    fills_up(bed, 4)


def test_a_standby_binds_nothing_and_then_takes_over_from_the_api_server_alone(bed, tmp_path):
    bed.add_nodes(1, cpu=3)
    bed.add("plain", app="plain")
    bed.add("first", notes=gang("all", all=3))
    eventually(lambda: len(bed.placed()) == 3 and len(bed.pods()) == 5)
    before, leader = bed.placed(), bed.cluster
    holder = bed.plane.call("GET", LEASE)["spec"]["holderIdentity"]
    with Cluster(tmp_path) as standby:
        configure(standby, bed.plane.kubeconfig("standby", {"token": bed.plane.raykorns_token()}))
        standby.up()
        assert "standing by" in standby.run("status").stdout
        assert (standby.get("/jobs"), bed.placed()) == ([], before)

        leader.run("down")
        bed.cluster = standby
        eventually(lambda: len(standby.get("/jobs")) == 2)
        assert bed.plane.call("GET", LEASE)["spec"]["holderIdentity"] not in ("", holder)
        bed.check()
        assert bed.placed() == before
        bed.finish("plain")
        eventually(lambda: bed.placed("first"))
    bed.cluster = leader
    leader.up()


def test_credentials_that_do_not_work_are_named(plane, cluster):
    configure(cluster, "missing.kubeconfig")
    assert "missing.kubeconfig" in cluster.refuses("up", "--config", "ray-config.yaml")
