"""YuniKorn's JSON, from the real core."""

from functools import partial

import pytest

from raykorn.actors.core.history import recorder
from raykorn.actors.core.queries.reports import (
    applications,
    events,
    nodes,
    partition,
    queues,
    usage,
)
from raykorn.protocol.errors import NotFound
from tests.actors.rig import Rig

QUEUES = """[{name: p, resources: {max: {vcore: 3}}, queues: [{name: q, maxapplications: 5,
    properties: {preemption.delay: 90s}, limits: [{groups: [ines], maxresources: {vcore: 2}}]}]}]"""


def first_applications(source, state, queue, status):
    return applications.page(source, state, applications.ids(source, state, queue, status))[0]


REPORTS = {
    "partition": partition.summary,
    "rules": partition.rules,
    "queue": queues.queue,
    "application": applications.one,
    "applications": first_applications,
    "nodes": partial(nodes.page, after=""),
    "node": nodes.one,
    "utilization": nodes.utilization,
    "usage": usage.usage,
    "events": events.batch,
}


def report(rig, name, *arguments):
    return REPORTS[name](rig.machines["core"].recorded, *arguments)


@pytest.fixture
def rig():
    rig = Rig(QUEUES, [("n1", 4)])
    rig.submit("false", queue="root.p.q")
    rig.wait(1)
    rig.submit(queue="root.p.q", count=3, gpu=0.5)
    rig.submit(queue="root.p.q", cpu=9)
    rig.wait(1)
    return rig


def test_queues_nest_with_their_use_and_headroom(rig):
    (parent,) = report(rig, "queue", "root", True)["children"]
    (leaf,) = parent["children"]
    assert (parent["absUsedCapacity"], parent["isLeaf"]) == ({"vcore": 66}, False)
    assert leaf["allocatedResource"] == {"vcore": 2000, "nvidia.com/gpu": 1}
    assert (leaf["pendingResource"]["vcore"], leaf["headroom"]["vcore"]) == (1000, 1000)
    assert (leaf["runningApps"], leaf["maxRunningApps"], leaf["preemptionDelay"]) == (1, 5, "1m30s")
    assert "children" not in report(rig, "queue", "ROOT.p", False)
    with pytest.raises(NotFound):
        report(rig, "queue", "root.other", False)


def test_applications_are_listed_by_state_even_after_the_shim_restarts(rig):
    rig.restart("shim")
    rig.wait(1)
    (ended,), (active,), (rejected,) = (
        report(rig, "applications", state, "", "") for state in ("completed", "active", "rejected")
    )
    assert (ended["applicationState"], "finishedTime" in ended) == ("Failed", True)
    assert "a task needs 9 CPU" in rejected["rejectedMessage"]
    assert [entry["applicationState"] for entry in active["stateLog"]] == ["Accepted", "Running"]
    assert [allocation["nodeId"] for allocation in active["allocations"]] == ["n1", "n1"]
    assert "group ines in queue root.p.q" in active["requests"][0]["allocationLog"][0]["message"]
    assert report(rig, "applications", "active", "root.p.q", "accepted") == []


def test_nodes_and_usage_agree_with_the_allocations(rig):
    node = report(rig, "node", "n1")
    assert (node["available"], node["utilized"]["vcore"]) == (
        {"vcore": 2000, "nvidia.com/gpu": 1},
        50,
    )
    cpu = next(found for found in report(rig, "utilization") if found["type"] == "vcore")
    assert cpu["utilization"][4] == {"bucketName": "40-50%", "numOfNodes": 1, "nodeNames": ["n1"]}
    assert report(rig, "usage", "user")["ines"]["groups"] == {"job-2": "ines"}
    leaf = report(rig, "usage", "group")["ines"]["queues"]["children"][0]["children"][0]
    assert (leaf["maxResources"], leaf["runningApplications"]) == ({"vcore": 2000}, ["job-2"])


def test_an_applications_events_are_each_recorded_once(rig):
    rig.restart("shim")
    rig.wait(1)
    events = report(rig, "events", None, 1000)["EventRecords"]
    changes = [
        (e["eventChangeType"], e["eventChangeDetail"]) for e in events if e["objectID"] == "job-1"
    ]
    assert changes == [(2, 203), (2, 201), (1, 204), (2, 200), (1, 206), (3, 500), (1, 210)]
    assert sum(e["objectID"] == "job-2" and e["eventChangeDetail"] == 201 for e in events) == 3


def test_events_and_ended_applications_are_bounded(monkeypatch):
    monkeypatch.setattr("raykorn.actors.core.history.events.EVENTS_KEPT", 20)
    monkeypatch.setattr(recorder, "APPS_KEPT", 2)
    rig = Rig()
    for _ in range(5):
        rig.submit("true")
        rig.wait(1)
    batch = report(rig, "events", None, 1000)
    assert (len(batch["EventRecords"]), batch["HighestID"] - batch["LowestID"]) == (20, 19)
    assert (
        report(rig, "events", batch["LowestID"] + 3, 2)["EventRecords"]
        == batch["EventRecords"][3:5]
    )
    assert report(rig, "events", 0, 9)["EventRecords"] == []
    assert len(report(rig, "applications", "completed", "", "")) == 2
