"""Gangs on a real API server, and what YuniKorn's REST routes show of them."""

import json

import pytest

from tests.cluster.backends.kubernetes.manifests import YUNIKORN, gang, with_template
from tests.support import eventually

pytestmark = pytest.mark.ray


def member_of(group):
    return {f"{YUNIKORN}task-group-name": group}


def with_an_impossible_group(parameters):
    """Group `a` has two members, and no node suits group `b`."""
    annotations = gang("a", parameters, a=2, b=1)
    groups = json.loads(annotations[f"{YUNIKORN}task-groups"])
    groups[1]["nodeSelector"] = {"absent": "label"}
    return annotations | {f"{YUNIKORN}task-groups": json.dumps(groups)}


def start_the_timeout(kube):
    """It runs from the first placeholder's grant, so the node comes once all three are waiting."""
    eventually(lambda: len(kube.pods("tg-")) == 3)
    for name in kube.pods("tg-"):
        kube.reason(name)
    kube.add_nodes(1)


def placeholder_counts(kube):
    """By task group: how many it had, how many were replaced, and how many timed out."""
    return {
        one["taskGroupName"]: (one["count"], one.get("replaced", 0), one.get("timedout", 0))
        for one in kube.application().get("placeholderData", ())
    }


def test_each_groups_pods_take_their_own_placeholders_nodes(kube):
    kube.add_nodes(4, cpu=2)
    kube.add("driver", annotations=gang("", a=2, b=3))
    eventually(lambda: kube.placed("driver"))
    held = {"a": [], "b": []}
    for one in kube.pods("tg-").values():
        held[one["metadata"]["annotations"][f"{YUNIKORN}task-group-name"]] += [
            one["spec"]["nodeName"]
        ]
    for group, nodes in held.items():
        for number in range(len(nodes)):
            kube.add(f"{group}-{number}", annotations=member_of(group))
    eventually(lambda: len(kube.placed("a-") | kube.placed("b-")) == 5 and not kube.pods("tg-"))
    for group, nodes in held.items():
        assert sorted(kube.placed(f"{group}-").values()) == sorted(nodes)
    assert placeholder_counts(kube) == {"a": (2, 2, 0), "b": (3, 3, 0)}


def test_a_job_with_more_pods_than_members_runs_them_all_and_counts_only_those(kube):
    kube.add_nodes(1, cpu=5)
    id = f"{kube.namespace}-app"
    kube.create(with_template("Job", "j", {"applicationId": id}, gang("all", all=3), replicas=5))
    eventually(lambda: len(kube.placed("j-")) == 5 and not kube.pods("tg-"))
    shown = kube.application()
    assert (shown["applicationState"], placeholder_counts(kube)) == ("Running", {"all": (3, 3, 0)})
    assert shown["maxUsedResource"] == {"vcore": 5000, "pods": 5}
    allocations = shown["allocations"]
    assert {one["allocationTags"]["kubernetes.io/meta/podName"] for one in allocations} == set(
        kube.pods()
    )
    assert [one.get("originator", False) for one in allocations].count(True) == 1
    assert [one.get("placeholderUsed", False) for one in allocations].count(True) == 3
    eventually(lambda: [task["state"] for task in kube.cluster.job(id)["tasks"]] == ["running"] * 5)


def test_a_soft_gang_that_times_out_goes_on_and_is_running(kube):
    for name in ("s0", "s1"):
        kube.add(name, annotations=with_an_impossible_group("placeholderTimeoutInSeconds=2"))
    start_the_timeout(kube)
    eventually(lambda: len(kube.placed("s")) == 2 and not kube.pods("tg-"))
    # It is Resuming until the scheduler's own watch shows that the placeholders have gone.
    eventually(lambda: kube.application()["applicationState"] == "Running")
    assert placeholder_counts(kube) == {"a": (2, 0, 2), "b": (1, 0, 1)}


def test_a_hard_gang_that_times_out_fails_and_holds_nothing(kube):
    parameters = "placeholderTimeoutInSeconds=2 gangSchedulingStyle=Hard"
    kube.add("first", annotations=with_an_impossible_group(parameters))
    start_the_timeout(kube)
    eventually(lambda: kube.pods()["first"]["status"]["phase"] == "Failed" and not kube.pods("tg-"))
    assert kube.pods()["first"]["status"]["reason"] == "ResourceReservationTimeout"

    def ended():
        found = kube.rest("partition/default/applications/completed")
        return next((one for one in found if one["applicationID"] == f"{kube.namespace}-app"), None)

    assert eventually(ended)["applicationState"] == "Failed"
    assert [one["timedout"] for one in ended()["placeholderData"]] == [2, 1]
    assert not any(node.get("allocations") for node in kube.rest("partition/default/nodes"))


def test_a_gang_keeps_its_turn_in_a_full_queue(kube):
    kube.new_namespace(**{"namespace.quota": json.dumps({"cpu": "3"})})
    kube.add_nodes(1, cpu=8)
    kube.add("a", app="a")
    eventually(kube.placed)
    for name in ("b0", "b1", "b2"):
        kube.add(name, app="b", annotations=gang("all", all=3))
    eventually(lambda: len(kube.pods("tg-")) == 3)
    kube.reason("b0")
    kube.add("c", app="c")
    assert kube.reason("c")["reason"] == "SchedulingSkipped"
    kube.delete("a")
    eventually(lambda: sorted(kube.placed()) == ["b0", "b1", "b2"])
    states = [kube.application(name)["applicationState"] for name in "abc"]
    assert states == ["Completing", "Running", "Accepted"]


def test_a_placeholder_that_someone_deletes_is_made_again_and_counted_once(kube):
    kube.add_nodes(1)
    kube.add("first", annotations=with_an_impossible_group(""))
    eventually(lambda: len(kube.placed("tg-")) == 2)
    old = {one["metadata"]["uid"] for one in kube.pods("tg-").values()}
    for name in kube.placed("tg-"):
        kube.delete(name)
    eventually(
        lambda: len({one["metadata"]["uid"] for one in kube.pods("tg-").values()} - old) == 2
    )
    eventually(lambda: len(kube.application().get("allocations", ())) == 2)
    assert placeholder_counts(kube)["a"] == (2, 0, 0)


def test_a_deleted_job_takes_its_placeholders_with_it(kube):
    kube.add_nodes(1)
    labels = {"applicationId": f"{kube.namespace}-app"}
    job = kube.create(with_template("Job", "j", labels, with_an_impossible_group("")))
    eventually(lambda: len(kube.placed("tg-")) == 2)
    kube.plane.call("DELETE", kube.url_of(job), {"propagationPolicy": "Background"})
    eventually(lambda: not kube.pods() and not kube.application().get("allocations"))


def test_a_placeholders_name_cannot_cancel_its_job(kube):
    kube.add_nodes(1)
    kube.add("first", annotations=gang("all", all=2))
    eventually(lambda: kube.placed("first") and len(kube.pods("tg-")) == 1)
    path = f"{kube.namespace}/{next(iter(kube.pods('tg-')))}"
    assert (
        f"is a placeholder of {kube.cluster.job(f'{kube.namespace}-app')['id']}"
        in kube.cluster.refuses("cancel", path)
    )
    assert "deletionTimestamp" not in kube.pods()["first"]["metadata"]


def test_a_gang_reserves_huge_pages(kube):
    (name,) = kube.add_nodes(1)
    change = {"status": {"allocatable": {"hugepages-2Mi": "100Mi"}}}
    kube.plane.call("PATCH", f"/api/v1/nodes/{name}/status", change)
    size = {"cpu": "1", "hugepages-2Mi": "50Mi"}
    annotations = gang("all") | {
        f"{YUNIKORN}task-groups": json.dumps([{"name": "all", "minMember": 2, "minResource": size}])
    }
    container = {"name": "main", "image": "none", "resources": {"limits": size}}
    for number in range(3):
        kube.add(f"p{number}", annotations=annotations, containers=[container])
    eventually(lambda: len(kube.placed("p")) == 2 and not kube.pods("tg-"))
    assert placeholder_counts(kube) == {"all": (2, 2, 0)}
    (waiting,) = kube.pods().keys() - kube.placed().keys()
    eventually(lambda: "hugepages-2Mi" in kube.reason(waiting)["message"])


def test_a_spark_driver_waits_for_its_executors_capacity(kube):
    kube.add_nodes(1, cpu=2)
    driver = kube.add("driver", annotations=gang("driver", driver=1, executor=3))
    eventually(lambda: len(kube.pods("tg-")) == 4 and len(kube.placed("tg-")) == 2)
    assert "placeholders" in kube.reason("driver")["message"]
    for found in kube.pods("tg-").values():
        assert found["metadata"]["ownerReferences"][0]["uid"] == driver["metadata"]["uid"]

    kube.add_nodes(1, cpu=2)
    eventually(lambda: kube.placed("driver") and len(kube.pods("tg-")) == 3)
    kube.add("intruder", app="other")
    assert kube.reason("intruder")["reason"] == "Unschedulable"
    held = sorted(kube.placed("tg-").values())
    for number in range(3):
        kube.add(f"exec-{number}", annotations={f"{YUNIKORN}task-group-name": "executor"})
    eventually(lambda: sorted(kube.placed("exec-").values()) == held)
    assert (kube.pods("tg-"), kube.placed("intruder")) == ({}, {})
    eventually(
        lambda: {"CreatingPlaceholders", "GangReservationComplete"} <= kube.events("driver").keys()
    )
    kube.finish("exec-0")
    eventually(lambda: kube.placed("intruder"))


def test_placeholders_go_with_the_pod_that_asked_for_them(kube):
    kube.add_nodes(1, cpu=2)
    kube.add("first", annotations=gang("all", all=3))
    eventually(lambda: len(kube.placed("tg-")) == 2)
    kube.plane.call("DELETE", kube.url("first"), {"propagationPolicy": "Orphan"})
    eventually(lambda: not kube.pods())


def test_a_waiting_gang_outlives_its_first_pod(kube):
    kube.add_nodes(1, cpu=2)
    kube.add("first", annotations=gang("all", all=3))
    eventually(lambda: len(kube.pods("tg-")) == 3)
    kube.add("second", annotations=gang("all", all=3))
    kube.reason("second")
    kube.delete("first")

    def owners():
        return [one["metadata"]["ownerReferences"][0]["name"] for one in kube.pods("tg-").values()]

    eventually(lambda: owners() == ["second"] * 3)


def test_a_gang_that_is_submitted_again_under_its_id_gathers_again(kube):
    kube.add_nodes(1, cpu=2)
    kube.add("old", annotations=gang("all", all=2))
    eventually(lambda: kube.placed("old"))
    kube.delete("old")
    kube.add("new", annotations=gang("all", all=3))
    assert "placeholders" in kube.reason("new")["message"]


def test_task_groups_that_cannot_be_read_give_a_warning_and_no_gang(kube):
    kube.add_nodes(1)
    kube.add("first", annotations=gang("all", all=0))
    eventually(lambda: kube.placed("first"))
    assert "minmember" in eventually(lambda: kube.events("first").get("TaskGroupsError"))
