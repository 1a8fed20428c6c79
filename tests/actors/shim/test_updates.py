"""`update`, and the limits that a queue puts on priorities and time limits."""

import pytest

from raykorn.actors.shim.jobs.configuration import ReloadRequest
from raykorn.protocol import backend as b
from raykorn.protocol.controls import Update
from raykorn.protocol.errors import BadInput, KeyReused
from raykorn.protocol.jobs import Requester
from raykorn.protocol.queues.load import load_queues
from tests.actors.core.harness import queue
from tests.actors.rig import INES, Rig

LIMITED = queue(
    "limited", 'adminacl: " leads"', priority_max=10, timelimit_default="1h", timelimit_max="4h"
)
QUEUES = f"""[{{name: q}}, {LIMITED}, {{name: small, resources: {{max: {{vcore: 1}}}}}},
             {queue("capped", timelimit_max="2h")}]"""
LEAD, ROOT = Requester("omar", ["leads"]), Requester("root", is_admin=True)


def answer_to(rig, **fields):
    rig.submit(request=(request := f"{len(rig.replies)}"), **fields)
    rig.settle()
    return rig.replies[request]


def test_only_an_admin_may_pass_the_highest_priority_and_nobody_the_longest_time():
    rig = Rig(QUEUES)
    assert answer_to(rig, queue="limited", priority=10, time_limit=4 * 3600).id
    assert str(answer_to(rig, queue="limited", priority=11)) == (
        "priority 11 is above 10, the highest that queue root.limited allows anyone but its admins"
    )
    for admin in (LEAD, ROOT):
        assert answer_to(rig, queue="limited", priority=11, by=admin).id
        assert str(answer_to(rig, queue="limited", time_limit=5 * 3600, by=admin)) == (
            "a time limit of 5h is above 4h, the longest that queue root.limited allows"
        )


@pytest.mark.parametrize(("name", "seconds"), [("limited", 3600), ("capped", 7200)])
def test_a_job_with_no_time_limit_gets_its_queues_default_or_else_its_longest(name, seconds):
    rig = Rig(QUEUES)
    rig.submit("sleep 99999", queue=name, request="key", grace=0)
    rig.settle()
    assert rig.core.requests["job-1.0.1"].max_runtime == seconds + 2
    rig.submit("sleep 99999", queue=name, request="key", grace=0)
    assert rig.replies["key"].id == "job-1"
    rig.wait(seconds + 1)
    assert rig.job(1).reason.startswith("it reached its time limit")


def test_a_key_that_comes_again_with_another_job_is_refused_even_after_an_update():
    rig = Rig()
    rig.submit("sleep 5", request="key")
    rig.settle()
    rig.update(1, priority=3)
    rig.restart("shim")
    rig.submit("sleep 5", request="key", caller="another trace")
    assert rig.replies["key"].id == "job-1"
    for other in ({"command": "sleep 6"}, {"command": "sleep 5", "priority": 3}):
        rig.submit(request="key", **other)
        assert isinstance(rig.replies["key"], KeyReused)
    assert rig.job(2) is None


def test_a_higher_priority_goes_first_also_after_a_restart():
    rig = Rig()
    for _ in range(4):
        rig.submit("sleep 10", cpu=2)
    rig.settle()
    assert rig.update(4, priority=9) == ["priority 0 -> 9"]
    assert rig.update(4, priority=9) == []
    rig.update(3, priority=5)
    rig.wait(11)
    assert rig.running == ["job-4.0.1"]
    rig.restart("shim")
    rig.wait(10)
    assert rig.running == ["job-3.0.1"]
    assert ("updated", "priority 0 -> 9, by ines") in rig.history(4)


def test_a_running_task_with_a_lowered_priority_can_be_preempted():
    rig = Rig(f"[{queue(preemption_priority='enabled')}]")
    rig.submit(cpu=2, priority=5)
    rig.submit(cpu=2, priority=3, by=Requester("omar"))
    rig.wait(10)
    assert rig.running == ["job-1.0.1"]
    rig.update(1, priority=1)
    rig.wait(2)
    assert rig.running == ["job-2.0.1"]
    assert ("preempted", "preempted by job-2.0, of omar in root.q") in rig.history(1)


def test_an_update_cannot_pass_a_limit_but_may_come_down_towards_it():
    rig = Rig(QUEUES)
    rig.submit(queue="limited")
    rig.settle()
    assert "above 10" in str(rig.update(1, priority=11))
    assert "above 4h" in str(rig.update(1, time_limit=5 * 3600, by=ROOT))
    assert rig.update(1, priority=100, by=LEAD) == ["priority 0 -> 100"]
    assert rig.update(1, time_limit=7200) == ["time limit 1h -> 2h"]
    assert rig.update(1, priority=50) == ["priority 100 -> 50"]
    assert "above 10" in str(rig.update(1, priority=51))
    assert rig.admin_log() == [
        ("omar", "update", "job-1", "ines's job: priority 0 -> 100, by omar")
    ]


@pytest.mark.parametrize("restarted", [None, "shim", "core"])
def test_a_running_tasks_time_limit_can_be_extended_and_cut(restarted):
    rig = Rig()
    rig.submit("sleep 50", time_limit=10)
    rig.submit("sleep 50")
    rig.wait(5)
    rig.update(1, time_limit=60)
    rig.update(2, time_limit=20)
    if restarted:
        rig.restart(restarted)
    rig.wait(60)
    assert (rig.job(1).state, rig.task(1).attempt) == ("succeeded", 1)
    assert rig.job(2).reason == "it reached its time limit of 20s"
    assert rig.task(2).finished - rig.task(2).started == 20


def test_an_extension_that_the_shim_died_before_sending_is_sent_by_the_next():
    rig = Rig()
    rig.submit("sleep 50", time_limit=10)
    rig.wait(5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rig, "is_for_a_dead_agent", lambda command: True)
        rig.update(1, time_limit=60)
    rig.restart("shim")
    rig.wait(60)
    assert (rig.job(1).state, rig.task(1).attempt) == ("succeeded", 1)


def test_a_task_whose_node_never_learnt_of_an_extension_runs_again_with_no_retry():
    rig = Rig()
    rig.is_for_a_dead_agent = lambda command: isinstance(command, b.SetTimeLimit)
    rig.submit("sleep 50", time_limit=10)
    rig.wait(5)
    rig.update(1, time_limit=60)
    rig.wait(60)
    assert (rig.job(1).state, rig.task(1).attempt) == ("succeeded", 2)


@pytest.mark.parametrize("fields", [{}, {"gang": True, "count": 2}, {"hold": True}])
def test_a_waiting_job_moves_to_another_queue_and_takes_its_default_time_limit(fields):
    rig = Rig(QUEUES)
    rig.submit("sleep 10", cpu=2)
    rig.submit("sleep 10", **fields)
    rig.settle()
    assert rig.update(2, queue="limited") == [
        "queue root.q -> root.limited",
        "time limit none -> 1h",
    ]
    rig.control("release", 2)
    rig.wait(11)
    assert rig.core.tree.by_path["root.limited"].used["vcore"] == 1000 * fields.get("count", 1)
    assert "has tasks running" in str(rig.update(2, queue="q"))
    assert rig.update(2, queue="limited") == []
    rig.wait(11)
    assert (rig.job(2).queue, rig.job(2).state) == ("root.limited", "succeeded")
    rig.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("fields", "target", "cause"),
    [
        ({"cpu": 2}, "small", "the maximum of queue root.small is 1"),
        ({"priority": 11}, "limited", "priority 11 is above 10"),
        ({"time_limit": 9 * 3600}, "capped", "above 2h"),
        ({}, "limted", "did you mean root.limited?"),
        ({}, "root", "root itself takes no jobs"),
    ],
)
def test_a_job_cannot_move_to_a_queue_that_would_refuse_it(fields, target, cause):
    rig = Rig(QUEUES)
    rig.submit(hold=True, **fields)
    rig.settle()
    refusal = rig.update(1, queue=target, max_running=1)
    assert isinstance(refusal, BadInput)
    assert cause in str(refusal)
    assert (rig.job(1).queue, rig.job(1).spec.max_running) == ("root.q", None)
    assert rig.core.apps["job-1"].queue.path == "root.q"


def test_two_updates_at_once_cannot_together_pass_a_limit():
    rig = Rig(QUEUES)
    rig.submit(hold=True)
    rig.settle()
    rig.shim.update("first", Update(1, INES, priority=99), rig.now)
    rig.shim.update("second", Update(1, INES, queue="limited"), rig.now)
    rig.turn("shim")
    rig.restart("core")
    rig.wait(5)
    assert rig.replies["first"] == ["priority 0 -> 99"]
    assert "above 10" in str(rig.replies["second"])


def test_backfill_plans_with_an_extended_time_limit():
    rig = Rig(f"[{queue(reservation='backfill')}]")
    rig.submit("sleep 500", time_limit=20, grace=0)
    rig.submit(cpu=2)
    rig.submit("sleep 60", time_limit=100, grace=0)
    rig.wait(5)
    assert rig.running == ["job-1.0.1"]
    rig.update(1, time_limit=600)
    rig.wait(5)
    assert rig.running == ["job-1.0.1", "job-3.0.1"]


def test_an_ended_job_cannot_be_updated():
    rig = Rig()
    rig.submit("true")
    rig.wait(1)
    assert str(rig.update(1, priority=1)) == "job-1 has ended"


def test_a_job_never_has_its_old_priority_in_its_new_queue():
    prod = queue("prod", priority_max=10, preemption_priority="enabled")
    rig = Rig(f"[{{name: q}}, {prod}]")
    rig.submit(cpu=2, queue="prod", priority=10, by=Requester("omar"))
    rig.wait(1)
    rig.submit(cpu=2, priority=2_000_000_000, count=3, max_running=1)
    rig.wait(5)
    rig.held.add(("core", "shim"))
    rig.shim.update("move", Update(2, INES, priority=0, queue="prod"), rig.now)
    rig.cancel(2, 0)  # the next task's ask is sent before the core has answered
    rig.wait(5)
    assert [ask.priority for ask in rig.core.apps["job-2"].requests.values()] == [0]
    rig.held.clear()
    rig.wait(5)
    assert (rig.running, rig.job(2).queue) == (["job-1.0.1"], "root.prod")


def test_a_move_is_judged_by_the_groups_that_the_owner_has_now():
    rig = Rig()
    teams = '[{name: open, submitacl: "*"}, {name: a, submitacl: " a"}, {name: b, submitacl: " b"}]'
    config = load_queues(f"partitions: [{{queues: {teams}}}]", "test").partition("default")
    rig.shim.reload(ReloadRequest("apply", config, ""))
    rig.submit(queue="open", hold=True, by=Requester("ines", ["a"]))
    rig.settle()
    in_b = Requester("ines", ["b"])
    assert "no submitacl lets user ines" in str(rig.update(1, queue="a", by=in_b))
    assert rig.update(1, queue="b", by=in_b) == ["queue root.open -> root.b"]
    assert rig.job(1).groups == rig.core.apps["job-1"].groups == ["b"]


def test_an_owner_cannot_move_a_job_from_under_an_admins_hold():
    rig = Rig(QUEUES)
    rig.submit(hold=True, by=LEAD)
    rig.settle()
    rig.control("hold", 1, user="root", as_admin=True)
    assert "only an admin can move it" in str(rig.update(1, queue="limited", by=LEAD))
    assert rig.update(1, queue="limited", by=ROOT)[0] == "queue root.q -> root.limited"
