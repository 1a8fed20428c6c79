"""Promises about when things happen, checked on a virtual clock.

The tests on real Ray check only the order of the same events.
"""

import pytest

from raykorn.actors.core.queries import estimates
from raykorn.protocol.messages import CORE
from tests.actors.core.harness import queue
from tests.actors.rig import Rig

TWO_NODES = (("a", 2), ("b", 2))


def backfilling():
    return Rig(f"[{queue(reservation='backfill')}]", TWO_NODES)


def submit(rig, command, **fields):
    """Returns the job's number."""
    rig.submit(command, **fields)
    rig.settle()
    return rig.shim.state.counters.job


def estimate(rig, job):
    partition = rig.machines[CORE].partition
    return next(filter(None, estimates.look_ahead(partition, f"job-{job}", rig.now)))


@pytest.mark.parametrize("long_job", ["sleep 11", "sleep 600"], ids=["ends itself", "is stopped"])
def test_under_an_endless_stream_of_small_jobs_a_large_gang_starts_by_its_estimate(long_job):
    rig, small = backfilling(), []

    def stream(seconds):
        for _ in range(round(seconds * 10)):
            if sum(not rig.journal.job(job).started for job in small) < 6:
                small.append(submit(rig, "sleep 1", time_limit=3, grace=0))
            rig.wait(0.1)

    long = submit(rig, long_job, time_limit=12, grace=0)
    stream(1.5)
    gang = submit(rig, "true", gang=True, count=4)
    while not estimate(rig, gang).booked:  # the small jobs that were ahead of it go first
        assert not rig.journal.job(gang).started
        stream(0.1)
    promised, promised_at = estimate(rig, gang), rig.now
    stream(15)

    started = rig.journal.job(gang).started
    assert rig.journal.job(long).finished <= started <= promised.start
    backfilled = [
        job for job in small if promised_at < (rig.journal.job(job).started or 0) < started
    ]
    assert backfilled, "nothing was backfilled"


def test_an_estimate_is_the_end_of_the_time_limit_and_grace_of_what_runs():
    rig = backfilling()
    submit(rig, "sleep 9999", gang=True, count=4, time_limit=3600, grace=30)
    granted_at = rig.now
    rig.wait(100)
    waiting = submit(rig, "true")
    promised = estimate(rig, waiting).start
    assert promised - granted_at == pytest.approx(3630, abs=2)
    rig.wait(3600)
    assert granted_at + 3600 <= rig.journal.job(waiting).started <= promised


@pytest.mark.parametrize("killed", [["core"], ["shim"], ["shim", "core"]])
def test_learned_run_times_survive_a_restart(killed):
    rig = Rig("[{name: q, properties: {raykorn.runtime: learned}}]")
    rig.submit("sleep 100")
    rig.submit("sleep 30 false")
    rig.wait(110)
    for actor in killed:
        rig.restart(actor)
    rig.settle()
    began = rig.now
    rig.submit("sleep 100", cpu=2)
    rig.submit("sleep 1", cpu=2)
    rig.wait(1)
    guess = estimate(rig, 4)
    assert (guess.start - began, guess.guess) == (pytest.approx(100, abs=1), True)
