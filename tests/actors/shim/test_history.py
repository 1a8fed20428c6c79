"""A job's history, its failures while it runs, its dependencies, its measured use and reruns."""

from random import Random

import pytest

from raykorn.cluster.api.usage import idle_gpus, usage
from raykorn.protocol import backend as b
from raykorn.protocol.errors import BadInput
from raykorn.protocol.jobs import Requester, Spec, Used
from raykorn.protocol.subsets import MAX_RANGES, without_tasks
from tests.actors.core.harness import queue
from tests.actors.rig import Rig


def test_a_history_has_each_start_eviction_failure_retry_and_change_across_a_restart():
    rig = Rig(f"[{{name: q}}, {queue('owner', 'resources: {guaranteed: {vcore: 2}}')}]")
    rig.submit("sleep 40 false", cpu=2, retries=1)
    rig.wait(1)
    rig.submit("sleep 1", cpu=2, queue="owner", by=Requester("omar"))
    rig.wait(10)
    rig.update(1, priority=2)
    rig.restart("shim")
    rig.wait(50)
    rig.control("cancel", 1, user="root", as_admin=True)
    rig.wait(1)
    assert rig.history(1) == [
        ("submitted", "submitted to root.q by ines"),
        ("started", "on node n1"),
        ("preempted", "preempted by job-2.0, of omar in root.owner"),
        ("started", "on node n1"),
        ("updated", "priority 0 -> 2, by ines"),
        ("failed", "exit status 1"),
        ("retried", "retry 1 of 1, in 1s"),
        ("started", "on node n1"),
        ("stopping", "cancelled by root"),
        ("cancelled", "cancelled by root"),
        ("cancelled", "cancelled by root"),
    ]
    assert rig.admin_log() == [("root", "cancel", "job-1", "ines's job: cancelled by root")]


def test_plain_successes_write_no_events_and_a_pruned_job_leaves_none():
    rig = Rig()
    rig.submit("true", count=50)
    rig.submit("false", count=5)
    rig.wait(5)
    assert rig.journal.events.last_id() == 2 + 2 + 2 * 5
    assert len(rig.history(1)) == 2 + 2 * 50
    while not rig.journal.prune(kept=0, rows=7):
        pass
    assert rig.journal.events.latest_of(1, None, 9) + rig.journal.events.of_tasks(2, 9) == []


def test_failed_tasks_show_while_the_rest_still_run():
    rig = Rig()
    rig.submit("sleep 10 false", count=3)
    rig.wait(11)
    assert rig.why(1) == "2 tasks have failed (job-1.0: exit status 1)"


@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize(
    ("first", "runs_after"),
    [
        ("sleep 5", {"after", "after_any"}),
        ("sleep 5 false", {"after_any", "after_failure"}),
        ("cancelled", {"after_any"}),
    ],
)
def test_each_kind_of_dependency_is_met_by_its_own_endings(first, runs_after, has_ended):
    rig = Rig()
    rig.submit("sleep 5" if first == "cancelled" else first)
    rig.settle()

    def end():
        if first == "cancelled":
            rig.cancel(1)
        rig.restart("shim")
        rig.wait(10)

    if has_ended:
        end()
    options = ("after", "after_any", "after_failure")
    for option in options:
        rig.submit("true", request=option, **{option: ["job-1"]})
    rig.settle()
    if not has_ended:
        assert [rig.why(n) for n in (2, 3, 4)] == [
            f"waiting for job-1 to {verb}" for verb in ("succeed", "end", "fail")
        ]
        end()
    rig.wait(1)
    for option in options:
        if has_ended and option not in runs_after:
            assert "so this job could never start" in str(rig.replies[option])
        else:
            state = rig.journal.job_for(option).state
            assert state == ("succeeded" if option in runs_after else "cancelled")


def test_measured_use_counts_beside_what_was_granted(monkeypatch):
    rig = Rig()
    monkeypatch.setattr("time.time", lambda: rig.now)
    rig.submit("sleep 3600", cpu=2, gpu=2)
    rig.wait(1800)
    measured = b.Measured("job-1.0.1", "n1", rig.now, Used(900, 2**30, 25.0), rig.now - 600)
    rig.shim.on_event(measured, rig.now)
    rig.turn("shim")
    (row,) = usage(rig.journal, 0, rig.now, [])
    assert row.hours == {"vcore": 1, "nvidia.com/gpu": 1}
    assert row.used == {"vcore": 0.25, "nvidia.com/gpu": 0.25, "memory": 0.5}
    rig.wait(900)
    assert usage(rig.journal, 0, rig.now, [])[0].used["vcore"] == 0.375, "it is taken to go on so"
    (idle,) = idle_gpus(rig.journal, rig.now - 500)
    assert (idle.task, idle.user, idle.gpus, idle.granted) == ("job-1.0", "ines", (0, 1), 2)
    assert idle_gpus(rig.journal, rig.now - 1600) == []
    rig.wait(901)
    assert idle_gpus(rig.journal, rig.now) == []
    assert usage(rig.journal, 0, rig.now, [])[0].used["vcore"] == 0.5


@pytest.mark.parametrize("seed", range(20))
def test_a_rerun_of_a_rerun_has_exactly_the_indexes_that_are_left(seed):
    random = Random(seed)
    spec = Spec(["true"], {}, count=random.randint(1, 60))
    total = spec.count
    left = list(range(total))
    while len(succeeded := [index for index in left if random.random() < 0.4]) < len(left):
        spec, left = without_tasks(spec, succeeded), sorted(set(left) - set(succeeded))
        assert (spec.indexes(range(99)), spec.subset.of, spec.first_index) == (left, total, left[0])
        positions = [left.index(index) if index in left else None for index in range(70)]
        assert list(map(spec.position, range(70))) == positions


def test_a_rerun_stays_small_or_is_refused():
    spec = Spec(["true"], {}, count=10_000_000)
    assert without_tasks(spec, range(1000)).subset.ranges == [(0, 1000)]
    with pytest.raises(BadInput, match="separate ranges"):
        without_tasks(spec, range(1, 3 * MAX_RANGES, 2))
