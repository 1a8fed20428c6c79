"""A copy of each release's state folder opens without a cluster."""

import os
from contextlib import closing

import pytest

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.prepare import prepare_journal
from tests.compatibility import stored
from tests.compatibility.driver import Driver


@pytest.fixture
def raykorn(recording, tmp_path):
    recording.copy_to(tmp_path)
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAYKORN_")}
    return Driver(tmp_path, env | {"RAYKORN_STATE_DIR": str(tmp_path / "state")})


def test_the_history_simulates_to_the_same_figures_and_actors_spans_are_read(recording, raykorn):
    assert stored.changed_answers(raykorn, recording, recording.answers["without a cluster"]) == []


def test_the_owner_keeps_their_token(recording, raykorn):
    assert raykorn.token == recording.answers["tokens"]["owner"]


@pytest.mark.parametrize("starts", [1, 2])
def test_the_journal_has_every_job_and_task(recording, raykorn, starts):
    path = raykorn.folder / "state" / "journal.db"
    for _ in range(starts):
        prepare_journal(path)

    answers = recording.answers["with a cluster"]
    listed = answers["jobs"]["raykorn jobs --all --json"]["answer"]
    with closing(Journal.open(path, writable=False)) as journal:
        jobs = journal.jobs(finished=True)
        assert [job.id for job in jobs] == [view["id"] for view in listed]
        for job, view in zip(jobs, listed, strict=True):
            assert (job.user, job.queue) == (view["user"], view["queue"])
            assert (job.submitted, job.finished) == (view["submitted"], view["finished"])
            assert job.spec.command == view["command"]
            tasks = journal.tasks(job.number, range(view["count"]))
            assert {task.id: task.exit_code for task in tasks if task.runs} == {
                task["id"]: task["exit_code"] for task in view["tasks"] if task["runs"]
            }

        recovered = journal.load()
    assert [job.id for job in recovered.jobs] == [v["id"] for v in listed if not v["finished"]]
    assert recovered.settings.text == answers["queues"]["GET /v1/config"]["answer"]["text"]
    assert recovered.settings.drained == ["b"]
    assert "root.fair.heavy" in {use.queue for use in recovered.past if any(use.average.values())}
