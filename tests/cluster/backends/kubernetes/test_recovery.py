"""An instance with an empty state folder shows users what its predecessor did."""

import pytest

from tests.cluster.backends.kubernetes.manifests import YUNIKORN, gang, pod
from tests.support import eventually

pytestmark = pytest.mark.ray


def what_users_see(kube):
    """All but the ids, and the times, which Kubernetes keeps only to the second."""
    shown = kube.application()
    keys = ("user", "groups", "queueName", "applicationState", "maxUsedResource", "placeholderData")
    allocations = {
        one["allocationTags"]["kubernetes.io/meta/podName"]: [
            one.get(key) for key in ("nodeId", "resource", "originator", "placeholderUsed")
        ]
        for one in shown["allocations"]
    }
    job = kube.cluster.job(f"{kube.namespace}-app")
    tasks = sorted((task["pod"], task["state"], task["node"]) for task in job["tasks"])
    seconds = shown["submissionTime"] // 10**9, int(job["submitted"])
    return [shown[key] for key in keys], allocations, tasks, seconds, job["user"], job["queue"]


def test_an_application_is_recovered_with_its_user_its_originator_and_its_past(kube):
    kube.add_nodes(2, cpu=2)
    labels = {"applicationId": f"{kube.namespace}-app"}
    kube.create(pod("z-driver", labels=labels, annotations=gang("all", all=4)), user="ann")
    eventually(lambda: kube.placed("z-driver"))
    for name in ("a", "b"):
        annotations = {f"{YUNIKORN}task-group-name": "all"}
        kube.create(pod(name, labels=labels, annotations=annotations), user="bob")
    eventually(lambda: len(kube.placed()) == 4 and len(kube.pods("tg-")) == 1)
    kube.finish("a")
    eventually(lambda: "succeeded" in str(what_users_see(kube)))
    eventually(lambda: len(kube.application()["allocations"]) == 3)
    before = what_users_see(kube)
    assert before[0][0] == "ann"

    kube.restart_with_an_empty_state_folder()
    kube.check()
    assert what_users_see(kube) == before
