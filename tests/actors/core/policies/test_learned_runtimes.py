"""`raykorn.runtime: learned`: what is predicted, and what ordering, backfill and estimates do."""

from itertools import count
from math import inf

import pytest

from raykorn.actors.core.policies.runtimes import history
from raykorn.actors.core.policies.runtimes.policy import REVISED_PER_FINISH, LearnedRuntimes
from raykorn.actors.core.queries import estimates
from raykorn.protocol import messages as m
from raykorn.protocol.programs import program_digests
from tests.actors.core.harness import Harness, amounts, partition_config, queue

serial = count()


def learning(cpu=4, **properties):
    core = Harness(f"[{queue(**{'reservation': 'backfill', 'runtime': 'learned'} | properties)}]")
    core.node("n1", cpu=cpu)
    return core


def job(id, command="train", user="ines", cpu=1, **fields):
    programs = program_digests("", command.split(), 0)
    app = m.AddApp(id, user, queue="q", keep=True, programs=programs)
    return [app, m.Ask(id, id, amounts(cpu), **fields)]


def finished(core, runtime, *args, **fields):
    id = f"old-{next(serial)}"
    core.send(*job(id, *args, **fields), m.Release(id, runtime), m.RemoveApp(id))


def predicted(core, *args, **fields):
    """As an estimate has it: when a job like this would end, if it started now."""
    core.send(*job("probe", *args, node="n1", **fields))
    probe = core.state.requests["probe"]
    end = core.partition.policies[LearnedRuntimes].predicted_end(probe, core.now)
    core.send(m.RemoveApp("probe"))
    return pytest.approx(end - core.now)


def test_the_jobs_that_resemble_it_most_decide():
    core = learning()
    finished(core, 100, "python train.py --seed 1")
    finished(core, 400, "python train.py --seed 2")
    finished(core, 900, "python eval.py", cpu=2)
    assert predicted(core, "python train.py --seed 1") == 100
    assert predicted(core, "python train.py --seed 3") == 200
    assert predicted(core, "python train.py --seed 3", cpu=2) == 200
    assert predicted(core, "make", cpu=2) == 900
    assert predicted(core, "make", cpu=3) == (200 * 900) ** 0.5


def test_nothing_is_learned_from_another_user_another_time_limit_or_a_failure():
    core = learning()
    finished(core, 100, user="omar")
    finished(core, 100, max_runtime=500)
    finished(core, None)
    assert predicted(core) == inf
    assert predicted(core, max_runtime=600) == 600
    assert predicted(core, max_runtime=500) == 100


def test_without_the_property_nothing_is_learned():
    core = learning(runtime="limit")
    finished(core, 100)
    assert predicted(core) == inf
    assert core.partition.policies[LearnedRuntimes].save(0) == []


def test_a_job_that_is_predicted_to_end_in_time_backfills_with_no_time_limit():
    core = learning()
    finished(core, 1000, "long")
    finished(core, 20, "short")
    core.send(*job("a", "long", cpu=2), *job("wide", cpu=4))
    core.wait(1)
    core.send(*job("b", "long"), *job("c", "short"))
    assert list(core.placed) == ["a", "c"]


@pytest.mark.parametrize(("runtime", "passes"), [("learned", ["c"]), ("limit", [])])
def test_only_a_prediction_passes_a_holder_and_only_one_whose_queue_learns(runtime, passes):
    holders = queue("r", reservation="backfill", runtime=runtime)
    core = Harness(f"[{queue(reservation='backfill', runtime='learned')}, {holders}]")
    core.node("n1", cpu=4)
    finished(core, 20)
    core.send(*job("a", max_runtime=86400))
    core.app("w", "r")
    core.ask("w-1", cpu=4)
    core.send(*job("b", user="new"), *job("c"))
    assert list(core.placed) == ["a", *passes]


def test_a_new_prediction_reaches_the_tasks_that_run():
    core = learning()
    finished(core, 100_000)
    core.app("a")
    core.ask("a-1", "a-2")
    core.send(*job("wide", cpu=4))
    core.wait(50)
    core.send(m.Release("a-1", 64))
    core.wait(1)
    assert core.backfill_reservations.first.plan.start == 128


def test_a_guessed_start_that_has_passed_causes_no_more_passes():
    core = learning()
    finished(core, 1000)
    core.send(*job("a", max_runtime=10), *job("b"), *job("wide", cpu=3), *job("c", cpu=4))
    core.send(*job("d", max_runtime=10**6, cpu=2))
    core.wait(5000)
    assert core.partition.deadline() is None


def test_the_job_with_the_least_predicted_work_goes_first():
    core = learning(cpu=1, order="smallest-first")
    finished(core, 1000, "long")
    finished(core, 20, "short")
    core.send(*job("a"))
    core.send(*job("b", "long"), *job("c", "short"))
    core.release("a")
    assert list(core.placed) == ["c"]


def test_an_estimate_from_predictions_says_that_it_is_a_guess_and_is_corrected():
    core = learning()
    finished(core, 1000)
    core.send(*job("a", cpu=4, max_runtime=inf), *job("b", cpu=4))
    assert core.estimate("b") == estimates.Estimate(pytest.approx(1000), guess=True)
    assert core.estimate("z", job("z", cpu=4)).start == pytest.approx(2000)
    core.wait(1500)
    assert core.estimate("b") == estimates.Estimate(3000, guess=True)


def test_on_a_large_cluster_the_holders_guess_is_its_plan(monkeypatch):
    monkeypatch.setattr(estimates, "MAX_SIZE", 1)
    core = learning()
    finished(core, 1024)
    core.send(*job("a", cpu=4), *job("b", cpu=4))
    assert core.estimate("b") == estimates.Estimate(2048, guess=True)

    knows_nothing = learning()
    knows_nothing.send(*job("a", cpu=4), *job("b", cpu=4))
    assert knows_nothing.estimate("b").start is None


def test_with_time_limits_and_no_history_an_estimate_is_no_guess():
    core = learning()
    core.send(*job("a", cpu=4, max_runtime=100), *job("b", cpu=4))
    assert core.estimate("b") == estimates.Estimate(100, booked=True)


@pytest.mark.parametrize("max_runtime", [inf, 10**6])
def test_a_task_that_outlives_its_prediction_is_left_alone_and_lets_longer_ones_pass(max_runtime):
    core = learning()
    finished(core, 100, max_runtime=max_runtime)
    core.send(*job("a", max_runtime=max_runtime), *job("wide", cpu=4))
    core.send(*job("b", max_runtime=5000))
    core.wait(200)
    assert list(core.placed) == ["a"]
    core.wait(100)
    assert (list(core.placed), core.evicted) == (["a", "b"], [])


def test_an_array_learns_from_its_own_first_tasks():
    core = learning(cpu=1)
    core.app("a")
    core.ask("a-1", "a-2", "a-3")
    core.send(*job("b"))
    assert core.estimate("b").start is None
    core.wait(50)
    core.send(m.Release("a-1", 50))
    assert core.estimate("b").start == pytest.approx(150)


def test_once_an_array_has_its_own_run_times_the_end_of_another_job_does_not_revise_it():
    core = learning(cpu=1)
    core.app("a")
    core.ask("a-1", "a-2", "a-3", "a-4")
    core.send(m.Release("a-1", 64), m.Release("a-2", 64), m.Release("a-3", 64_000))
    finished(core, 100)
    array = core.state.apps["a"]
    assert core.partition.policies[LearnedRuntimes].planned_runtime(array, inf) == 128


def test_a_sweep_that_was_submitted_at_once_learns_from_its_first_jobs_a_few_at_a_time():
    core = learning(cpu=1)
    core.send(*(message for n in range(100) for message in job(f"j{n}")))

    def revised():
        backlog = core.partition.backlog
        return sum(backlog.class_of(r).planned_runtime == 128 for r in backlog.requests())

    for n in range(2):
        core.send(m.Release(f"j{n}", 64), m.RemoveApp(f"j{n}"))
        assert revised() == (n + 1) * (REVISED_PER_FINISH - 1)


def test_a_new_time_limit_or_configuration_changes_the_prediction():
    core = learning(cpu=1)
    finished(core, 64)
    core.send(*job("a"), *job("b"))

    def planned():
        return core.partition.backlog.class_of(core.state.requests["b"]).planned_runtime

    assert planned() == 128
    for runtime, expected in (("limit", inf), ("learned", 128)):
        core.send(m.Reload(0, partition_config(f"[{queue(runtime=runtime)}]")))
        assert planned() == expected
    core.send(m.UpdateAsks(job("b", max_runtime=500)[1:]))
    assert planned() == 500


def test_what_is_kept_is_bounded_and_a_new_core_that_is_given_it_predicts_alike(monkeypatch):
    monkeypatch.setattr(history, "MAX_USERS", 3)
    monkeypatch.setattr(history, "MAX_TRAITS", 8)
    old, new = learning(), learning()
    for user in ("u1", "u2", "u3", "u1", "u4"):
        for n in range(20):
            finished(old, 100 + n, f"train {n}", user)
    saved = old.partition.policies[LearnedRuntimes].save(old.now)
    assert {one.user: len(one.averages) for one in saved} == {"u1": 8, "u2": 0, "u3": 8, "u4": 8}
    new.send(*(one for one in saved if one.averages))
    for core in (old, new):
        assert [predicted(core, "train 18", user) for user in ("u1", "u2")] == [118, inf]
