"""The stages that a pod's task goes through, on the pod shim's and the core's state machines."""

import re
from itertools import product
from pathlib import Path

import msgspec
import pytest

import raykorn.actors
from raykorn.actors.shim.pods.binder import BIND_BACK_OFF
from raykorn.actors.shim.pods.recorder import Recorder
from raykorn.actors.store.records import Changes, IllegalTransition, Settings, Stage, Task
from raykorn.protocol import messages as m
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import contract
from raykorn.protocol.kubernetes import objects as o
from tests.actors.core.harness import partition_config, queue
from tests.actors.shim.pod_rig import PodRig

NODE = o.Node(o.Metadata("n1", uid="n1"), status=o.NodeStatus({"cpu": "1", "pods": "9"}))
TO_STARTING = ["waiting", "reserving", "starting"]


def pod(name="a", queue="root.q", node="", phase="", deleted=False):
    """It needs the whole node."""
    metadata = {
        "name": name,
        "namespace": "ns",
        "uid": name,
        "labels": {contract.APP_ID: name, contract.QUEUE: queue},
        "creationTimestamp": "1970-01-01T00:16:40Z",
        "deletionTimestamp": "1970-01-01T01:00:00Z" if deleted else None,
    }
    containers = [{"resources": {"requests": {"cpu": "1"}}}]
    spec = {"schedulerName": "raykorn", "nodeName": node, "containers": containers}
    return msgspec.convert({"metadata": metadata, "spec": spec, "status": {"phase": phase}}, o.Pod)


@pytest.fixture
def rig(monkeypatch):
    rig, move_to = PodRig(), Task.move_to

    def record_move(task, stage, now):
        move_to(task, stage, now)
        rig.moves[task.pod].append(stage)

    monkeypatch.setattr(Task, "move_to", record_move)
    yield rig
    rig.assert_traces_end_whole()
    rig.journal.close()


def test_a_pod_passes_through_the_same_stages_as_a_jobs_task(rig):
    rig.start_shim(NODE, pod())
    (bind,) = rig.sent(k.Bind)
    assert (rig.take_moves(), bind.pod, bind.node) == (TO_STARTING, pod(), "n1")
    rig.send(k.Changed(pod(node="n1")))
    rig.send(k.Changed(pod(node="n1", phase="Succeeded")))
    assert rig.take_moves() == ["running", "ended", "done"]
    assert (rig.task().outcome, rig.task().attempt) == ("succeeded", 1)


@pytest.mark.parametrize(("phase", "learnt"), [("Succeeded", [("any inf", 500)]), ("Failed", [])])
def test_the_run_time_of_a_pod_that_succeeds_is_learnt_and_journalled(rig, phase, learnt):
    queues = partition_config(f"[{queue(runtime='learned')}]")
    rig.journal.commit(0, Changes(settings=Settings(queues, "")))
    rig.start_shim(NODE, pod(node="n1"))
    rig.wait(500)
    rig.send(k.Changed(pod(node="n1", phase=phase)))
    rig.wait(40)
    saved = [list(one.averages.items())[-1] for one in rig.journal.load().runtimes]
    assert saved == [(trait, pytest.approx(seconds)) for trait, seconds in learnt]


@pytest.mark.parametrize("deleted", [False, True])
def test_a_pod_that_is_bound_at_first_sight_catches_up(rig, deleted):
    rig.start_shim(NODE, pod(node="n1", deleted=deleted))
    assert rig.take_moves() == [*TO_STARTING, "running", *(["stopping"] if deleted else [])]
    assert (rig.sent(k.Bind), rig.journal.job(1).running, rig.task().started) == ([], 1, rig.now)


def test_a_failed_bind_ends_the_attempt_and_the_next_follows_a_back_off(rig):
    rig.start_shim(NODE, pod())
    rig.take_moves()
    rig.send(k.BindFailed("a", "refused"))
    assert rig.take_moves() == ["ended", "delayed"]
    assert (rig.task().attempt, rig.task().node, rig.task().outcome) == (2, "", None)
    rig.wait(BIND_BACK_OFF)
    assert (rig.take_moves(), len(rig.sent(k.Bind))) == (TO_STARTING, 2)


def evict(rig):
    rig.start_shim(NODE, pod(node="n1"), pod("b", "root.owner"))
    rig.take_moves()
    rig.wait(2)
    assert (rig.take_moves(), rig.sent(k.Delete)) == (["stopping"], [k.Delete("ns/a", "a")])


def test_an_evicted_pod_stops_and_counts_as_cancelled_although_it_fails(rig):
    evict(rig)
    rig.send(k.Changed(pod(node="n1", phase="Failed", deleted=True)))
    assert (rig.take_moves(), rig.take_moves("b")) == (["ended", "done"], TO_STARTING)
    assert (rig.task().outcome, rig.task().reason) == ("cancelled", "preempted by pod ns/b")


def test_an_eviction_that_died_with_its_shim_leaves_the_pod_running_and_counted_once(rig):
    evict(rig)
    started = rig.task().started
    rig.start_shim(NODE, pod(node="n1"))
    assert (rig.task().stage, rig.task().reason, rig.task().started) == ("running", "", started)
    assert rig.journal.job(rig.task().job).running == 1


SITUATIONS = {
    "held": ([NODE, pod()], [k.BindFailed("a", "refused")], "delayed"),
    "waiting": ([pod()], [], "waiting"),
    "being bound": ([NODE, pod()], [], "starting"),
    "bound": ([NODE, pod(node="n1")], [], "running"),
    "terminating": ([NODE, pod(node="n1", deleted=True)], [], "stopping"),
}


def reach(rig, situation):
    objects, events, stage = SITUATIONS[situation]
    rig.start_shim(*objects)
    for event in events:
        rig.send(event)
    assert rig.task().stage == stage
    rig.take_moves()


@pytest.mark.parametrize("situation", SITUATIONS)
@pytest.mark.parametrize("while_down", [False, True])
def test_a_deleted_pod_ends_from_any_stage(rig, situation, while_down):
    reach(rig, situation)
    if while_down:
        rig.start_shim(NODE)
    else:
        rig.send(k.Deleted(pod()))
    assert rig.take_moves() == ["ended", "done"]
    assert (rig.task().reason, rig.journal.job(1).running) == ("the pod was deleted", 0)


@pytest.mark.parametrize("while_down", [False, True])
@pytest.mark.parametrize(("deleted", "state"), [(True, "cancelled"), (False, "failed")])
def test_a_pod_that_fails_because_it_was_deleted_is_cancelled(rig, deleted, state, while_down):
    reach(rig, "bound")
    stopped = pod(node="n1", phase="Failed", deleted=deleted)
    if while_down:
        rig.start_shim(NODE, stopped)
    else:
        rig.send(k.Changed(stopped))
    rig.wait(40)
    assert (rig.task().outcome, rig.journal.job(1).state) == (state, state)


@pytest.mark.parametrize("after", ["waiting", "being bound", "bound", "terminating"])
@pytest.mark.parametrize("before", SITUATIONS)
def test_a_new_shim_follows_the_api_server_whatever_the_journal_says(rig, before, after):
    """Even a bound pod can be unbound again, if etcd is restored from a backup."""
    reach(rig, before)
    objects, _, stage = SITUATIONS[after]
    rig.start_shim(*objects)
    assert (rig.task().stage, rig.task().job, rig.task().index) == (stage, 1, 0)


def test_any_stage_that_a_pod_can_show_may_follow_any_other_but_none_follows_its_end(rig):
    recorder = Recorder(rig.journal.load(), [], rig.now, rig.journal)
    job = recorder.job_for(m.AddApp("a", "ines"), pod())
    shown = [Stage(stage) for _, _, stage in SITUATIONS.values()]
    for first, second in product(shown, repeat=2):
        task = recorder.task_for(job, pod())
        recorder.update(job, task, first)
        recorder.update(job, task, second)
        assert task.stage is second
        recorder.end(job, task, None)
        with pytest.raises(IllegalTransition, match="cannot go from done"):
            recorder.update(job, task, first)


def test_only_move_to_assigns_a_stage():
    assignment = re.compile(r"^[\w., ]*\.stage\b[\w., ]* = ", re.MULTILINE)
    sources = Path(raykorn.actors.__file__).parent.rglob("*.py")
    found = [path.name for path in sources for _ in assignment.findall(path.read_text())]
    assert found == ["records.py"]


def test_a_spent_budget_binds_no_more_pods_across_a_restart_until_it_is_raised(rig):
    def configured(budget):
        return k.Configured(partition_config(f"[{queue(budget_cpu=budget)}]"), budget, {})

    rig.start_shim(NODE, pod())
    rig.send(configured("10s"), k.Changed(pod(node="n1")))
    rig.wait(6)
    rig.start_shim(NODE, pod(node="n1"), pod("b"))
    rig.wait(6)
    rig.send(k.Changed(pod(node="n1", phase="Succeeded")))
    rig.restart_core()
    rig.wait(5)
    assert rig.task("b").stage == "waiting"
    rig.send(configured("1h"))
    assert rig.task("b").stage == "starting"
    assert [event.kind for _, event in rig.journal.events.latest_of(0, None, 9)] == ["budget"]


def test_a_cancel_of_anothers_pods_and_their_end_are_recorded(rig):
    rig.start_shim(NODE, pod(node="n1"))
    rig.shim.cancel(1, None, "root")
    rig.settle()
    rig.send(k.Changed(pod(node="n1", phase="Failed", deleted=True)))
    rig.wait(40)
    ((_, entry),) = rig.journal.events.admin_log(0, 0, 9)
    assert (entry.user, entry.action, entry.subject) == ("root", "cancel", "job-1")
    kinds = [event.kind for _, event in rig.journal.events.latest_of(1, None, 9)]
    assert kinds == ["cancelled", "stopping"]
