"""What the journal does alike in SQLite and in PostgreSQL."""

from contextlib import closing
from random import Random

import msgspec
import pytest

from raykorn.actors.store import event_tables
from raykorn.actors.store.address import connect
from raykorn.actors.store.copying import copy_journal
from raykorn.actors.store.journal import Filter, Journal, JournalError
from raykorn.actors.store.records import (
    FIRST_PLACEHOLDER,
    AdminEntry,
    Block,
    Bundle,
    Changes,
    Counters,
    Event,
    Job,
    Outcome,
    Stage,
    Task,
    Use,
)
from raykorn.actors.store.usage import seconds_held
from raykorn.cluster.tools.simulator.clock import Clock
from raykorn.cluster.tools.simulator.hosts import System
from raykorn.cluster.tools.simulator.run import Run
from raykorn.protocol.jobs import RayJob, Spec
from raykorn.protocol.messages import RuntimeCheckpoint

AWKWARD = "a\\b\"c'd,{e} NULL %s ? $1 é\n"


def job(number, finished=None, name="", **fields):
    spec = Spec(["true"], {"vcore": 1}, name=name)
    made = Job(number, f"request-{number}", spec, "ines", [], 0.0, "root.q", finished=finished)
    return msgspec.structs.replace(made, **fields)


def numbers(journal, **filters):
    return [
        job.number for job in journal.page(Filter(**{"finished": True} | filters), 0, -1, False)
    ]


def test_a_replaced_shim_cannot_write(journal):
    old = journal.next_epoch("shim")
    journal.commit(old, Changes([job(1)]))
    assert journal.next_epoch("shim") == old + 1
    with pytest.raises(JournalError, match="has been replaced"):
        journal.commit(old, Changes([job(2)]))
    assert [job.number for job in journal.load().jobs] == [1]


def test_a_commit_that_fails_midway_changes_nothing(journal):
    journal.commit(0, Changes([job(1)]))
    with pytest.raises(JournalError, match="cannot write the journal"):
        journal.commit(0, Changes([job(2), job(3, request="request-1")], counters=Counters(3)))
    assert (numbers(journal), journal.load().counters) == ([1], None)
    journal.commit(0, Changes([job(2)]))
    assert numbers(journal) == [1, 2]


def test_learned_run_times_are_replaced_by_user_and_read_oldest_first(journal):
    def commit(*checkpoints):
        journal.commit(0, Changes(runtimes=[RuntimeCheckpoint(*one) for one in checkpoints]))

    commit(("a", 1, {"x": 1}), (AWKWARD, 2, {"x": 2}), ("gone", 3, {"x": 3}))
    commit(("a", 4, {"x": 4}), ("a", 5, {"y": 5}), ("gone", 6, {}))
    kept = [(one.user, one.averages) for one in journal.load().runtimes]
    assert kept == [(AWKWARD, {"x": 2}), ("a", {"y": 5})]


def test_a_snapshot_sees_one_commit_and_the_version_shows_the_next(journal, address):
    with closing(Journal.open(address, writable=False)) as reader:
        before = reader.version()
        with reader.snapshot():
            assert numbers(reader) == []
            journal.commit(0, Changes([job(1)]))
            assert numbers(reader) == []
        assert (numbers(reader), reader.version() != before) == ([1], True)


def test_any_text_comes_back_as_it_was(journal):
    odd = job(1, name=AWKWARD, request=AWKWARD, user="NULL", reason="a NUL: \0")
    task = Task(1, 0, 1, Stage.WAITING, 0.0, reason="\0")
    event, entry = Event(1.5, "failed", AWKWARD, 1), AdminEntry(0.1, "NULL", "", AWKWARD, "")
    journal.commit(0, Changes([odd], [task], events=[event, Event(2, "", "\0")], admin_log=[entry]))
    assert msgspec.to_builtins(journal.job_for(AWKWARD)) == msgspec.to_builtins(odd)
    assert journal.pending_tasks(1, 5)[0].reason == "\0"
    assert journal.events.latest_of(1, None, 5) == [(1, event)]
    assert journal.events.admin_log(0, 0, 5) == [(1, entry)]
    assert numbers(journal, name=AWKWARD, user="NULL", search=AWKWARD[1:].upper()[:-2]) == [1]
    assert numbers(journal, user="\0") == []


def test_jobs_are_found_by_each_filter(journal):
    jobs = [
        job(1, name="Train Étude", queue="root.ml.a"),
        job(2, user="omar", queue="root.ml2", running=1),
        job(13, 5.0, state="failed", request="/ray/x", queue="root.ml"),
    ]
    tasks = [
        Task(1, 0, 1, Stage.RUNNING, 0.0, node="a", more_bundles=[Bundle("b", "", ())]),
        Task(13, 0, 1, Stage.DONE, 0.0, node="a"),
    ]
    journal.commit(0, Changes(jobs, tasks))
    expected = [
        ({"finished": False}, [1, 2]),
        ({"state": "running"}, [2]),
        ({"queue": "root.ml"}, [1, 13]),
        ({"user": "omar"}, [2]),
        ({"search": "TRAIN"}, [1]),
        ({"search": "job-1"}, [1, 13]),
        ({"search": "true", "searcher": "omar"}, [2]),
        ({"from_ray": True}, [13]),
        ({"search": "Étude"}, [1]),
        ({"name": "T*n*"}, [1]),
        ({"name": "true"}, []),
        ({"node": "a"}, [1, 13]),
        ({"node": "a", "finished": False}, [1]),
        ({"node": "b"}, [1]),
    ]
    assert [(filters, numbers(journal, **filters)) for filters, _ in expected] == expected
    assert journal.count(Filter(finished=True)) == {"pending": 1, "running": 1, "failed": 1}
    assert journal.states([2, 13, 99]) == {2: "running", 13: "failed"}


def test_a_command_is_searched_and_sorted_by_only_where_it_may_be_seen(journal):
    jobs = [job(1, user="omar", queue="root.ml.a"), job(2, name="m", queue="root.b"), job(3)]
    for one, word in zip(jobs, ("zebra", "hidden", "ant"), strict=True):
        one.spec = msgspec.structs.replace(one.spec, command=["run", word, "--fast"])
    journal.commit(0, Changes(jobs))

    def by_name(**filters):
        return journal.sorted_numbers(Filter(True, **filters), "name", False, 0, 9)

    assert numbers(journal, search="--FAST") == [1, 3]
    assert numbers(journal, search="zebra --fast", searcher="ines") == []
    assert numbers(journal, search="zebra", searcher="mei", administered=["root.m"]) == []
    assert numbers(journal, search="zebra", searcher="mei", administered=["root.ml"]) == [1]
    assert (by_name(), by_name(searcher="mei")) == ([2, 3, 1], [1, 3, 2])
    assert journal.sorted_numbers(Filter(True), "user", True, 1, 1) == [3]
    assert journal.sorted_numbers(Filter(True), "age", False, 0, 2) == [3, 2]
    assert journal.count_by(Filter(False), "user") == {
        "ines": {"pending": 2},
        "omar": {"pending": 1},
    }


def test_tasks_are_counted_and_paged_by_the_state_that_users_see(journal):
    done = {"stage": Stage.DONE, "outcome": Outcome.FAILED}
    kinds = [{}, {"started": 1.0}, {"stage": Stage.ENDED}, done, {}, done]
    common = {"job": 1, "attempt": 1, "stage": Stage.WAITING, "since": 0.0}
    tasks = [Task(index=index, **common | kind) for index, kind in enumerate(kinds)]
    journal.commit(0, Changes([job(1)], [*tasks, Task(index=FIRST_PLACEHOLDER, **common)]))
    for state, indexes in {"pending": [0, 4], "running": [1, 2], "failed": [3, 5]}.items():
        assert [task.index for task in journal.tasks_in(1, state, range(9))] == indexes
        assert [task.index for task in journal.tasks_in(1, state, range(1, 2))] == indexes[1:]
    assert journal.count_tasks(job(1), "pending") == 2


def test_wildcards_match_alike_in_both(path, database):
    random = Random(1)

    def text(longest):
        return "".join(random.choices("ab^-][*?.\\", k=random.randint(1, longest)))

    changes = Changes([job(number, name=text(2)) for number in range(1, 200)])
    with closing(Journal.open(path)) as one, closing(Journal.open(database)) as other:
        one.commit(0, changes)
        other.commit(0, changes)
        patterns = [text(4) for _ in range(300)] + [f"[{text(5)}]*" for _ in range(700)]
        found = {pattern: numbers(one, name=pattern) for pattern in patterns}
        assert [p for p in patterns if numbers(other, name=p) != found[p]] == []
        assert sum(map(bool, found.values())) > 300


def test_tasks_are_found_by_how_far_they_have_got(journal):
    tasks = [
        Task(1, 0, 1, Stage.DONE, 0.0, outcome=Outcome.SUCCEEDED, started=1.0),
        Task(1, 1, 1, Stage.DONE, 0.0, outcome=Outcome.FAILED, pod="ns/p"),
        Task(1, 2, 1, Stage.ENDED, 0.0, started=1.0),
        Task(1, 3, 1, Stage.RUNNING, 0.0, started=0.0),
        Task(1, 4, 1, Stage.WAITING, 0.0),
        Task(1, 5, 1, Stage.HELD, 0.0),
    ]
    journal.commit(0, Changes([job(1, name="app", running=1), job(2, 1.0)], tasks))
    assert list(journal.succeeded_indexes(1)) == [0]
    assert [task.index for task in journal.pending_tasks(1, 9)] == [4, 5]
    assert [task.index for task in journal.pending_tasks(1, 9, include_waiting=False)] == [5]
    assert [(job.number, task.index) for job, task in journal.running_tasks()] == [(1, 3)]
    assert [task.index for task in journal.last_done_tasks(1, 9)] == [1, 0]
    assert [journal.named(name) for name in ("app", "ns/p", "x")] == [(1, None), (1, 1), None]
    subjects = [(1, None), (1, 1), (1, 3), (1, 9), (2, None), (3, 0)]
    assert journal.ended(subjects) == [(1, 1), (2, None), (3, 0)]


def test_long_reads_and_large_commits_lose_no_row(journal):
    jobs = [job(number) for number in range(1, 401)]
    tasks = [Task(n, index, 1, Stage.WAITING, 0.0) for n in range(1, 401) for index in range(15)]
    journal.commit(0, Changes(jobs, tasks))
    assert [task.id for task in journal.live_tasks()] == [task.id for task in tasks]
    assert numbers(journal) == list(range(1, 401))
    page = journal.page(Filter(finished=False), 300, 100, newest_first=True)
    assert [job.number for job in page] == list(range(299, 199, -1))


def test_only_the_oldest_finished_jobs_are_pruned_and_a_little_at_a_time(journal):
    tasks = [Task(2, index, 1, Stage.DONE, 0.0) for index in range(25)]
    jobs = [job(1), job(2, 10.0), job(3, 30.0), job(4, 20.0)]
    journal.commit(0, Changes(jobs, tasks, events=[Event(0, "", "", 3), Event(0, "", "", 2)]))
    assert [journal.prune(kept=1, rows=10) for _ in range(3)] == [False, False, True]
    assert numbers(journal) == [1, 3]
    assert (journal.tasks(2, range(25)), journal.events.latest_of(2, None, 9)) == ([], [])
    journal.commit(0, Changes(events=[Event(0, "", "", 3)]))
    assert [id for id, _ in journal.events.latest_of(3, None, 9)] == [3, 1]


def test_only_the_newest_news_and_admin_entries_are_kept(journal, monkeypatch):
    monkeypatch.setattr(event_tables, "NEWS_KEPT", 2)
    monkeypatch.setattr(event_tables, "ADMIN_ENTRIES_KEPT", 2)
    journal.set_webhooks(["early"])
    for _ in range(2):
        news, entry = Event(0, "drained", ""), AdminEntry(0, "", "", "", "")
        journal.commit(0, Changes(events=[news] * 2, admin_log=[entry] * 2))
    assert [id for id, _ in journal.events.for_webhooks(range(9), ["drained"])] == [3, 4]
    assert [id for id, _ in journal.events.admin_log(0, 0, 9)] == [3, 4]
    journal.set_webhooks(["early", "late"])
    assert [journal.notified(name) for name in ("early", "late", "other")] == [0, 4, None]


def test_only_unfinished_jobs_keep_their_logs_uploads_and_queues_in_use(journal):
    jobs = [job(1), job(2), job(3, finished=10.0, state="failed", queue="root.old")]
    ray_job = RayJob("id", py_modules={"a.whl": "module"})
    jobs[1].spec = Spec(["true"], {}, working_dir="folder", call="call", ray_job=ray_job)
    jobs[2].spec = Spec(["true"], {}, working_dir="old")
    journal.commit(0, Changes(jobs))
    assert journal.files_in_use() == {"job-1", "job-2", "folder", "call", "module"}
    assert journal.files_in_use(failed_since=5) - journal.files_in_use() == {"old"}
    assert journal.queues_in_use() == ["root.q"]


def test_usage_adds_up_over_commits_and_periods(journal):
    day = 86400 * 20_000
    for _ in range(2):
        uses = [Use("root.q", "ines", {"vcore": 3}, day + 30, day + end) for end in (90, 200_000)]
        journal.commit(0, Changes(uses=uses))
    first = day // 60
    held = seconds_held(journal.usage(first + 1, first + 9999), first + 1, first + 9999)
    assert held == {("root.q", "ines", "vcore"): 2 * 3 * (30 + 199_940)}
    assert sum(step.rise for step in journal.usage_from(first + 1)) == -12
    assert [step.rise for step in journal.steps_of(["root.q"], first, 1440)] == [6, -6]


def test_usage_is_kept_for_names_of_any_length(journal):
    name = Random(0).randbytes(2000).hex()
    for _ in range(2):
        journal.commit(0, Changes(uses=[Use(name, name, {name: 1}, 0, 60)]))
    assert seconds_held(journal.usage(0, 9), 0, 9) == {(name, name, name): 120}


def test_a_copy_there_and_back_has_every_row(path, database, tmp_path):
    with closing(Journal.open(path)) as journal:
        Run(System(Clock(3), journal, lambda line: None)).play()
        events = [Event(0, "", AWKWARD, 999)] * 1200  # more than a page
        changes = Changes([job(999, 1.0)], events=events, blocks={1: Block(1, "a", "", {})})
        changes.admin_log.append(AdminEntry(1.0, "ines", "drain", "a", ""))
        journal.commit(journal.epoch("shim"), changes)
        journal._db.run("DELETE FROM events WHERE id = ?", journal.events.last_id())
        back = Journal.in_memory()
        with closing(back):
            for source, target in (
                (journal._db, connect(database, True)),
                (connect(database, True), back._db),
            ):
                with source.reading(), target.writing():
                    counts = copy_journal(source, target)
            assert all(counts.values()), counts
            assert sorted(back._db.connection.iterdump()) == sorted(
                journal._db.connection.iterdump()
            )


@pytest.mark.parametrize(
    "seed", [1, 2, *(pytest.param(n, marks=pytest.mark.long) for n in range(3, 40))]
)
def test_the_simulator_runs_alike_on_both(path, database, seed):
    logs = []
    for address in (path, database):
        with closing(Journal.open(address)) as journal:
            logs.append([])
            Run(System(Clock(seed), journal, logs[-1].append)).play()
    assert logs[0] == logs[1] != []
