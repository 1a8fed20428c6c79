"""The scheduler passes the simulator's seeds, and the simulator finds the bugs that are planted."""

import os
import subprocess
import sys
import warnings
from collections import Counter

import pytest

from raykorn.actors.runtime import link, placement_groups
from raykorn.actors.shim.jobs import capacity, controller
from raykorn.actors.shim.jobs.attempts import Attempts
from raykorn.cluster.tools.simulator.invariants import Invariant
from raykorn.cluster.tools.simulator.run import simulate
from tests.actors.core.harness import seed_batches
from tests.cluster.tools.simulator.planted_bugs import BUGS

COMMAND = [sys.executable, "-m", "raykorn.cluster.simulator"]


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.long) for first in (100, 200))]
)
def test_no_seed_loses_or_leaks_anything(first):
    results = [simulate(seed) for seed in range(first, first + 100)]
    failures = [f"--replay {r.seed}: {r.failure}" for r in results if r.failure]
    assert failures == []
    faults = sum((result.faults for result in results), Counter())
    assert len(faults) == 30, "a kind of fault is unused"


def test_a_seed_replays_exactly_in_any_process():
    first, second = (
        subprocess.check_output([*COMMAND, "--replay", "7"], env=os.environ | {"PYTHONHASHSEED": n})
        for n in "12"
    )
    assert first == second
    assert first.count(b"\n") > 50


def test_the_command_sums_up_the_seeds_that_it_is_given():
    flags = ["--first", "3", "--seeds", "2", "--processes", "2"]
    output = subprocess.check_output([*COMMAND, *flags], text=True)
    assert output.startswith(
        f"2 seeds, {simulate(3).events + simulate(4).events:,} events, 0 failed"
    )


def find_seed(bug):
    """A seed under which the bug's invariant is violated: the pinned one, or else the first."""
    others = Counter()
    for seed in (bug.seed, *range(300)):
        result = simulate(seed)
        if result.violated is bug.invariant:
            return seed
        if result.violated:
            others[result.violated.name] += 1
        elif result.failure and not (bug.may_raise and f": {bug.may_raise}" in result.failure):
            pytest.fail(f"the bug is misplanted: seed {seed} crashed {result.failure}")
    pytest.fail(f"no seed violated {bug.invariant.name}; others that were: {dict(others)}")


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught_by_its_invariant(monkeypatch, name):
    bug = BUGS[name]
    bug.plant(monkeypatch.setattr)
    if (seed := find_seed(bug)) != bug.seed:
        warnings.warn(f"seed {bug.seed} no longer finds {name}; pin seed {seed}", stacklevel=1)


def test_a_crash_does_not_count_as_catching_a_bug(monkeypatch):
    monkeypatch.setattr(Attempts, "open", lambda self: None)  # it lacks an argument
    with pytest.raises(pytest.fail.Exception, match=r"misplanted: seed \d+ crashed .* TypeError"):
        find_seed(BUGS["drop_a_release"])


def test_each_invariant_catches_some_planted_bug():
    assert {bug.invariant for bug in BUGS.values()} == set(Invariant)


@pytest.mark.parametrize("seeds", seed_batches(100, 20))
def test_no_seed_fails_when_all_long_work_takes_many_turns(monkeypatch, seeds):
    """The simulator's workloads are small, so this makes the slices small too."""
    monkeypatch.setattr(link, "BATCH_SIZE", 3)
    monkeypatch.setattr(controller, "JOBS_PER_TURN", 1)
    monkeypatch.setattr(placement_groups, "MAX_IN_FLIGHT", 2)
    monkeypatch.setattr(capacity, "USUAL_GROUPS", 1)
    assert [f"{r.seed}: {r.failure}" for r in map(simulate, seeds) if r.failure] == []
