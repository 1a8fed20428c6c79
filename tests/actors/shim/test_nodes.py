"""Keeping tasks off nodes: `--exclude`, drains at a set time, and bad nodes."""

import pytest

from raykorn.actors.shim.jobs import bad_nodes
from raykorn.protocol import backend as b
from raykorn.protocol.jobs import Requester, Used
from raykorn.protocol.views import NEVER
from tests.actors.core.harness import queue
from tests.actors.rig import Rig

TWO_NODES = (("n1", 4), ("n2", 4))


def nodes_of(rig, job):
    return {c.node for c in rig.commands_of(b.Start) if c.key.startswith(f"job-{job}.")}


def news(rig):
    return [event.text for _, event in reversed(rig.journal.events.latest_of(0, None, 100))]


@pytest.mark.parametrize("fields", [{"count": 9}, {"gang": True, "count": 4}, {"bundles": 4}])
def test_an_excluded_node_gets_no_part_of_the_job(fields):
    rig = Rig(nodes=TWO_NODES)
    rig.submit("sleep 1", exclude=["n1", "n9"], request="key", **fields)
    rig.wait(10)
    assert (rig.job(1).state, set(rig.task(1).nodes) | nodes_of(rig, 1)) == ("succeeded", {"n2"})
    assert rig.replies["key"].warnings == ["there is no node 'n9' to exclude"]


def test_a_job_whose_exclusions_leave_too_little_says_that_it_can_never_start():
    rig = Rig(nodes=TWO_NODES)
    rig.submit(exclude=["n1", "n2"])
    rig.submit(exclude=["n1"], gang=True, count=5)
    rig.wait(1)
    assert rig.why(1) == f"{NEVER}it excludes every node that could hold it"
    assert rig.why(2) == f"{NEVER}the nodes that it may use can hold only 4 of its 5 members"


@pytest.mark.parametrize("fields", [{}, {"hold": True}, {"after": ["job-1"]}])
def test_neither_a_planned_drain_nor_a_hold_nor_a_dependency_hides_that_it_never_fits(fields):
    rig = Rig(nodes=TWO_NODES)
    rig.submit()
    rig.settle()
    rig.drain("n1", at=rig.now + 60)
    rig.submit(cpu=64, **fields)
    rig.restart("core")
    rig.wait(5)
    assert rig.why(2).startswith(f"{NEVER}no node has 64 CPU; the largest has 4 CPU")


# Drains


@pytest.mark.parametrize("restarted", [None, "shim", "core"])
@pytest.mark.parametrize("reservation", ["node", "backfill"])
def test_until_its_drain_a_node_takes_only_tasks_that_will_have_ended(restarted, reservation):
    rig = Rig(f"[{queue(reservation=reservation)}]")
    rig.submit("sleep 10", cpu=2, time_limit=20)
    rig.submit(cpu=2)
    rig.submit(gang=True, count=2, time_limit=200)
    rig.submit("sleep 20", count=20, time_limit=25, grace=3)
    rig.settle()
    rig.drain("n1", at=(at := rig.now + 100), reason="new fans")
    if restarted:
        rig.restart(restarted)
    rig.wait(80)
    assert rig.why(2) == "1 node is to be drained before its time limit would end"
    assert news(rig) == []
    rig.wait(100)
    assert (nodes_of(rig, 2), nodes_of(rig, 3)) == (set(), set())
    assert rig.job(4).results == {"succeeded": 6}
    assert max(rig.task(4, index).started for index in range(6)) + 28 <= at
    assert news(rig) == ["node n1 was drained by operator: new fans"]
    assert [rig.task(job).attempt for job in (2, 3)] + [rig.task(4, 6).attempt] == [1, 1, 1]
    rig.drain("n1", drained=False)
    rig.wait(1000)
    assert [entry[1] for entry in rig.admin_log()] == ["drain", "undrain"]
    rig.assert_nothing_is_left()


def test_preemption_goes_on_before_a_drain_for_what_will_have_ended():
    rig = Rig(f"[{{name: q}}, {queue('owner', 'resources: {guaranteed: {vcore: 2}}')}]")
    rig.submit("sleep 999", cpu=2)
    rig.settle()
    rig.drain("n1", at=rig.now + 500)
    rig.submit(queue="owner", cpu=2)
    rig.wait(10)
    assert rig.running == ["job-1.0.1"]
    rig.update(2, time_limit=200)
    rig.wait(10)
    assert rig.running == ["job-2.0.1"]


def test_only_an_admin_may_extend_a_task_past_its_nodes_drain():
    rig = Rig()
    rig.drain("n1", at=rig.now + 500)
    rig.submit("sleep 999", time_limit=100)
    rig.wait(10)
    assert rig.update(1, time_limit=400) == ["time limit 1m40s -> 6m40s"]
    assert "job-1.0 is on node n1, which drains at" in str(rig.update(1, time_limit=600))
    assert rig.update(1, time_limit=600, by=Requester("root", is_admin=True))
    rig.drain("n1")
    assert "which is drained" in str(rig.update(1, time_limit=700))


def test_an_extension_that_crosses_a_grant_cannot_outlast_a_drain():
    rig = Rig()
    rig.drain("n1", at=rig.now + 100)
    rig.submit("sleep 999", time_limit=10, hold=True)
    rig.settle()
    rig.control("release", 1)
    assert rig.update(1, time_limit=5000)
    rig.wait(50)
    assert rig.running == []


def test_a_repeated_drain_changes_nothing_and_a_later_one_does_not_undrain():
    rig = Rig()
    for reason in ("fans", "fans", "", "disk"):
        assert rig.drain("n1", reason=reason) is None
    assert "drained already" in str(rig.drain("n1", at=rig.now + 100))
    assert "no node 'n9'" in str(rig.drain("n9"))
    assert [entry[3] for entry in rig.admin_log()] == ["fans", "disk"]
    assert len(news(rig)) == 1


# Bad nodes


def with_a_broken_node(nodes=TWO_NODES, *names):
    rig = Rig(nodes=nodes)
    for name in names or ["n1"]:
        rig.backend.nodes[name].is_broken = True
    return rig


def drained(rig):
    return rig.journal.settings().drained


def test_a_node_that_fails_several_jobs_is_drained_and_their_retries_are_given_back():
    rig = with_a_broken_node()
    for command in ("sleep 1", "sleep 2", "sleep 3", "sleep 50"):
        rig.submit(command, retries=1)
        rig.wait(0.1)
    rig.wait(20)
    assert news(rig) == [
        "node n1 was drained: job-1, job-2, job-3 failed there at once,"
        " and then ran well on other nodes"
    ]
    assert rig.admin_log()[0][:3] == ("raykorn", "drain", "n1")
    assert (rig.running, rig.task(4).failures) == (["job-4.0.2"], 0)
    assert [event for event, _ in rig.history(4)][1:5] == [
        "started",
        "failed",
        "retried",
        "started",
    ]
    assert rig.history(4)[5][1] == "its failures on node n1 use no retry, as that node is bad"
    rig.restart("shim")
    rig.submit("sleep 1", count=8)
    rig.wait(60)
    assert {rig.job(number).state for number in range(1, 6)} == {"succeeded"}
    rig.assert_nothing_is_left()


def test_sweeps_with_no_retries_show_up_a_bad_node_too():
    rig = with_a_broken_node()
    for _ in range(3):
        rig.submit("sleep 1", count=3)
        rig.wait(5)
    assert drained(rig) == ["n1"]


def test_sweeps_that_come_together_lose_only_their_first_tasks_to_a_bad_node():
    rig = with_a_broken_node()
    for _ in range(3):
        rig.submit("sleep 1", count=20)
    rig.wait(100)
    assert drained(rig) == ["n1"]
    assert sum(rig.job(number).results.get("failed", 0) for number in (1, 2, 3)) <= 20
    rig.assert_nothing_is_left()


def test_a_job_and_its_reruns_count_as_one():
    rig = with_a_broken_node()
    for number in range(6):
        rig.submit("sleep 1", retries=1, first_run="job-1" if number else "")
        rig.wait(5)
    assert (drained(rig), rig.job(6).state) == ([], "succeeded")


def test_a_long_run_elsewhere_counts_as_a_success():
    rig = with_a_broken_node()
    for _ in range(3):
        rig.submit("sleep 9999", retries=1)
        rig.wait(0.1)
    for seconds, expected in ((100, []), (300, ["n1"])):
        rig.wait(seconds)
        for key in rig.running:
            rig.shim.on_event(b.Measured(key, "n2", rig.now, Used(1.0)), rig.now)
        rig.turn("shim")
        assert drained(rig) == expected


@pytest.mark.parametrize(("jobs", "count"), [(1, 200), (10, 1), (10, 5)])
def test_broken_jobs_drain_no_node_and_get_just_their_retries(jobs, count):
    rig = Rig(nodes=TWO_NODES)
    for _ in range(jobs):
        rig.submit("false", count=count, retries=2)
    rig.submit("sleep 0.5", count=50)
    rig.wait(2000)
    assert drained(rig) == []
    assert len(rig.backend.starts) == 3 * jobs * count + 50
    rig.assert_nothing_is_left()


def test_one_job_that_fails_on_one_node_alone_does_not_drain_it():
    rig = with_a_broken_node()
    rig.submit("sleep 1", count=100, retries=9)
    rig.wait(1000)
    assert drained(rig) == []


@pytest.mark.parametrize(("gpu_of_success", "expected"), [(2, []), (0, ["n1"])])
def test_a_later_success_clears_a_node_but_only_on_the_same_gpus(gpu_of_success, expected):
    rig = Rig(nodes=TWO_NODES)
    for _ in range(3):
        rig.backend.nodes["n1"].is_broken = True
        rig.submit("sleep 1", gpu=1, retries=1)
        rig.wait(5)
        rig.backend.nodes["n1"].is_broken = False
        if not drained(rig):
            rig.submit("sleep 1", gpu=gpu_of_success, exclude=["n2"])
            rig.wait(5)
        rig.drain("n2", drained=False)
    assert drained(rig) == expected


def test_at_most_a_tenth_of_the_nodes_are_drained_as_bad():
    rig = with_a_broken_node([(f"n{n}", 4) for n in range(1, 5)], "n1", "n2")
    for _ in range(30):
        rig.submit("sleep 1", retries=9)
        rig.wait(1)
    rig.wait(2000)
    assert len(drained(rig)) == 1


def test_a_retry_waits_only_briefly_for_another_node_and_not_at_all_if_there_is_none():
    rig = Rig(nodes=TWO_NODES)
    rig.submit("sleep 999", cpu=4)
    rig.submit("false", retries=1)
    rig.wait(2)
    assert "1 node is avoided for now, as it failed there" in rig.why(2)
    rig.restart("shim")
    rig.wait(bad_nodes.AVOIDED_FOR)
    assert rig.job(2).state == "failed"
    rig.submit("false", retries=1, exclude=[rig.task(1).node])
    rig.wait(1.5)
    assert rig.job(3).state == "failed"
