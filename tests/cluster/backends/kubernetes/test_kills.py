"""Actors die. `kube` checks that the audit is clean and no node was overcommitted."""

import os
import signal

import pytest

from raykorn.actors.runtime.actor import Failpoint
from raykorn.cluster.launch.backends import FOR_PODS
from raykorn.cluster.launch.failpoints import set_failpoint
from tests.cluster.backends.kubernetes.manifests import YUNIKORN, gang
from tests.support import eventually

pytestmark = pytest.mark.ray


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, id=kind.name, marks=() if kind.name == "shim" else pytest.mark.long)
        for kind in FOR_PODS
    ],
)
def test_an_actor_killed_mid_gang_and_again_mid_start_leaves_no_placeholder(kube, kind):
    cluster = kube.cluster
    kube.add_nodes(1, cpu=2)
    kube.add("m0", annotations=gang("all", all=4))
    eventually(lambda: len(kube.pods("tg-")) == 4 and len(kube.placed("tg-")) == 2)
    held = {found["metadata"]["uid"] for found in kube.pods("tg-").values()}
    set_failpoint(cluster.state.failpoints, kind.name, Failpoint(kind.steps[-1], "kill"))
    before = cluster.actor(kind.name)
    os.kill(before["pid"], signal.SIGKILL)
    kube.add_nodes(1, cpu=2)
    assert eventually(lambda: cluster.replaced(before))["epoch"] >= before["epoch"] + 2
    eventually(lambda: kube.placed("m0") and len(kube.placed("tg-")) == 3)
    assert {found["metadata"]["uid"] for found in kube.pods("tg-").values()} < held

    for number in (1, 2, 3):
        kube.add(f"m{number}", annotations={f"{YUNIKORN}task-group-name": "all"})
    cluster.kill(kind.name)  # while they take their placeholders' capacity
    eventually(lambda: len(kube.placed("m")) == 4 and not kube.pods("tg-"))
