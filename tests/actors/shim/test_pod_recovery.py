"""What a shim with an empty journal makes of the ConfigMaps and of the pods' past."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from raykorn.protocol.kubernetes import app_record, contract
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import objects as o
from tests.actors.core.harness import partition_config
from tests.actors.shim.fake_api_server import FakeApiServer, annotated
from tests.actors.shim.pod_rig import PodRig
from tests.actors.shim.pod_workloads import node, pod

INVALID = k.Misconfigured("line 3 is wrong", o.ConfigMap(o.Metadata("yunikorn-configs")))


def queues(text):
    return k.Configured(partition_config(text), text, {})


def small(name, app="app", queue="root.q", user="ann"):
    about = {contract.USER: f'{{"user": "{user}"}}'}
    return pod(name, app, cpu=1, labels={contract.QUEUE: queue}, annotations=about)


def finish(api, name, phase="Succeeded"):
    api.add(replace(api.objects[name], status=o.PodStatus(phase)))


@pytest.fixture
def lose_the_journal():
    def lose(api):
        rig.now, api.rig = api.rig.now, rig
        api.restart_shim()
        api.settle()
        return rig

    rig = PodRig()
    with closing(rig.journal):
        yield lose


def jobs(rig):
    found = rig.journal.jobs(finished=True)
    return sorted((job.app, job.user, job.queue, bool(job.finished), job.results) for job in found)


def test_good_queues_outlast_a_bad_file_and_a_restart_but_not_the_journal(
    pod_rig, lose_the_journal
):
    api = FakeApiServer(pod_rig, node("a", 8))
    api.configure(queues("[{name: q, resources: {max: {vcore: 2}}}]"))
    api.configure(INVALID)
    api.restart_shim()
    api.add(small("p0"))
    assert list(api.placed) == ["p0"]
    assert not pod_rig.shim.configuration.problem.stops_scheduling

    rig = lose_the_journal(api)
    api.add(small("p1"), small("p2"))
    api.restart_shim()
    api.wait(5)
    assert (list(api.placed), rig.shim.configuration.problem.stops_scheduling) == (["p0"], True)
    assert "line 3 is wrong" in api.objects["p1"].condition("PodScheduled").message

    api.configure(queues("[{name: q, resources: {max: {vcore: 2}}}]"))
    assert (sorted(api.placed), rig.shim.configuration.problem) == (["p0", "p1"], None)


@pytest.mark.parametrize("restart", ["nothing", "shim", "core"])
def test_queues_that_were_refused_are_applied_when_the_busy_queue_is_empty(pod_rig, restart):
    api = FakeApiServer(pod_rig, node("a", 8), small("old"))
    api.settle()
    api.configure(queues("[{name: q, queues: [{name: x}]}]"))
    api.add(small("new", "second", "root.q.x"))
    {"nothing": api.settle, "shim": api.restart_shim, "core": pod_rig.restart_core}[restart]()
    api.wait(10)
    assert list(api.placed) == ["old"]
    assert "applied once" in pod_rig.shim.configuration.problem.text
    api.delete("old")
    api.wait(35)
    assert (list(api.placed), pod_rig.shim.configuration.problem) == (["new"], None)


@pytest.mark.parametrize("restart", ["nothing", "shim", "core"])
def test_pods_that_wait_for_a_new_queue_go_on_waiting_after_a_bad_file(pod_rig, restart):
    nested = queues("[{name: q, queues: [{name: x, resources: {max: {vcore: 1}}}]}]")
    api = FakeApiServer(pod_rig, node("a", 8), small("old"))
    api.configure(queues("[{name: q}]"))
    api.configure(nested)
    api.add(small("p0", "second", "root.q.x"), small("p1", "second", "root.q.x"))
    api.configure(INVALID)
    {"nothing": api.settle, "shim": api.restart_shim, "core": pod_rig.restart_core}[restart]()
    api.delete("old")
    api.wait(35)
    assert "not in force yet" in api.objects["p0"].condition("PodScheduled").message
    assert not api.placed
    assert "line 3 is wrong" in pod_rig.shim.configuration.problem.text

    api.configure(nested)
    assert (list(api.placed), pod_rig.shim.configuration.problem) == (["p0"], None)


def test_a_good_file_that_a_bad_one_follows_at_once_holds_no_pod_back(pod_rig):
    api = FakeApiServer(pod_rig, node("a", 8))
    api.settle()
    pod_rig.send(queues("[{name: other}]"), INVALID)
    api.add(small("p0", queue="root.other"))
    assert list(api.placed) == ["p0"]
    assert "line 3 is wrong" in pod_rig.shim.configuration.problem.text


def test_finished_pods_come_back_as_the_tasks_and_jobs_that_they_were(pod_rig, lose_the_journal):
    pods = [
        small("done", "past"),
        small("failed", "past"),
        small("first"),
        small("live", user="bob"),
    ]
    api = FakeApiServer(pod_rig, node("a", 8), *pods)
    api.settle()
    for name, phase in (("done", "Succeeded"), ("failed", "Failed"), ("first", "Succeeded")):
        finish(api, name, phase)
    api.wait(31)
    before = jobs(pod_rig)
    assert before == [
        ("app", "ann", "root.q", False, {"succeeded": 1}),
        ("past", "ann", "root.q", True, {"succeeded": 1, "failed": 1}),
    ]
    rig = lose_the_journal(api)
    assert jobs(rig) == before
    api.restart_shim()
    api.settle()
    assert jobs(rig) == before


def test_an_application_keeps_its_queue_and_user_when_its_first_pod_has_gone(
    pod_rig, lose_the_journal
):
    api = FakeApiServer(pod_rig, node("a", 8), small("first", queue="root.owner"))
    api.settle()
    api.add(small("second", user="bob"))
    api.delete("first")
    assert [job[:3] for job in jobs(lose_the_journal(api))] == [("app", "ann", "root.owner")]


@pytest.mark.parametrize(
    "text",
    [
        "[",
        '{"submitted": 1, "originator": "x", "queue": "root.owner", "user": "eve", "pod": "other"}',
        '{"submitted": 1e99, "originator": "x", "queue": "root.owner", "pod": "p"}',
        '{"submitted": 1, "originator": "x", "queue": "root..", "pod": "p"}',
    ],
)
def test_a_record_that_is_damaged_or_another_pods_is_ignored(pod_rig, text):
    api = FakeApiServer(pod_rig, node("a"), annotated(small("p"), {app_record.ANNOTATION: text}))
    api.settle()
    assert [job[:3] for job in jobs(pod_rig)] == [("app", "ann", "root.q")]
