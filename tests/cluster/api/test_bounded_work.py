"""Listings and long polls cost little, and hold nobody up.

The HTTP server and the journal are real. No actor runs, so the test writes the journal itself.
"""

import asyncio
import http.client
import json
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.prepare import prepare_journal
from raykorn.actors.store.records import Changes, Job, Outcome, Settings, Stage, Task
from raykorn.cluster.api import jobs, replies, spool
from raykorn.cluster.api.server import Server
from raykorn.cluster.api.service import READERS, Service
from raykorn.cluster.client.api import Api
from raykorn.cluster.client.follow import LogReader
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.controls import ControlResult
from raykorn.protocol.errors import BadInput, StillStarting, Unavailable
from raykorn.protocol.jobs import SUCCEEDED, Spec
from raykorn.protocol.launch import LaunchConfig
from tests.actors.core.harness import partition_config
from tests.cluster.cli.in_process import Cli
from tests.support import HANG_TIMEOUT, eventually


class Supervisor:
    """Its core is down until one is set. Its shim raises `refusals`, then takes any call."""

    def __init__(self):
        self.calls, self.refusals, self.core = [], [], None

    async def call_actor(self, name, call, restart_timeout):
        self.calls.append(call.method)
        if name == "core" and self.core:
            return pickle.dumps(await call.apply(self.core))
        if name == "core":
            raise Unavailable("the core is not running")
        if self.refusals:
            raise self.refusals.pop()
        return pickle.dumps([ControlResult(True)] if call.method == "control" else None)


class Served:
    def __init__(self, folder):
        self.state, self.supervisor = StateDir(folder / "state"), Supervisor()
        self.state.create()
        prepare_journal(self.state.journal)
        self.journal = Journal.open(self.state.journal)
        self.journal.commit(0, Changes(settings=Settings(partition_config("[{name: q}]"), "")))
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.is_open, self.is_over = threading.Event(), threading.Event()

    async def serve(self):
        self.loop = asyncio.get_running_loop()
        self.service = Service(LaunchConfig(), self.state, self.supervisor, 0.0)
        server = Server(self.service, pytest.fail)
        await server.open(self.listener)
        self.token = self.state.token.read_text()
        self.is_open.set()
        await asyncio.to_thread(self.is_over.wait)
        await server.close()
        self.service.journal.close()

    def on_loop(self, call):
        async def run():
            return call()

        return asyncio.run_coroutine_threadsafe(run(), self.loop).result()

    def add(self, numbers, tasks=1, word="true", done=False):
        spec = Spec([word], {"vcore": 1000}, count=tasks)
        job = {"state": SUCCEEDED, "finished": 1.0, "results": {SUCCEEDED: tasks}} if done else {}
        added = [Job(n, str(n), spec, "ines", [], 0.0, "root.q", **job) for n in numbers]
        each = [task(n, index, done) for n in numbers for index in range(tasks)]
        self.journal.commit(0, Changes(added, each))

    def send(self, path, prefix="/v1"):
        connection = http.client.HTTPConnection(self.address, timeout=HANG_TIMEOUT)
        connection.request("GET", prefix + path, headers={"Authorization": f"Bearer {self.token}"})
        return closing(connection)

    def pages(self, query):
        while query:
            with self.send(f"/jobs{query}") as connection:
                response = connection.getresponse()
                yield response.read()
            query = response.getheader("Link", "")[1:].partition(">")[0]

    def api(self):
        return Api(self.address, self.token)

    def waiting(self):
        return self.on_loop(lambda: sum(map(len, self.service.endings.waiters.values())))


def task(job, index, done):
    if done:
        return Task(job, index, 1, Stage.DONE, 0.0, outcome=Outcome.SUCCEEDED)
    return Task(job, index, 1, Stage.WAITING, 0.0)


@pytest.fixture
def served(tmp_path):
    served = Served(tmp_path)
    thread = threading.Thread(target=asyncio.run, args=[served.serve()])
    thread.start()
    assert served.is_open.wait(HANG_TIMEOUT)
    yield served
    served.is_over.set()
    thread.join()
    served.journal.close()


@pytest.fixture
def small_slices(monkeypatch):
    for name, value in {"SLICE_JOBS": 8, "SLICE_TASKS": 30, "SLICE_BYTES": 10_000}.items():
        monkeypatch.setattr(jobs, name, value)
    monkeypatch.setattr(spool, "IN_MEMORY", 1000)


@pytest.fixture
def unlike_jobs(served, small_slices):
    served.add(range(1, 21))
    served.add(range(21, 41), tasks=20, done=True)
    served.add(range(41, 61), word="é\x9b" * 1000)
    return served


@pytest.mark.parametrize("order", ["oldest", "newest"])
def test_short_pages_are_bounded_and_add_up_to_the_whole_listing(unlike_jobs, order):
    query = f"?all=1&tasks=1000&order={order}"
    (whole,) = map(json.loads, unlike_jobs.pages(query))
    bodies = list(unlike_jobs.pages(f"{query}&short=1"))
    pages = list(map(json.loads, bodies))
    assert [job for page in pages for job in page] == whole
    assert len({job["id"] for job in whole}) == 60
    assert max(map(len, pages)) == 8
    assert max(sum(len(job["tasks"]) for job in page) for page in pages) < 30 + 20
    assert max(map(len, bodies)) < 10_000 + max(len(json.dumps(job)) for job in whole)


def test_a_page_is_full_unless_it_is_the_last_as_released_clients_expect(unlike_jobs):
    pages = list(map(json.loads, unlike_jobs.pages("?all=1&tasks=1000&limit=25")))
    assert list(map(len, pages)) == [25, 25, 10]
    assert all(len(job["tasks"]) == job["count"] for page in pages for job in page)
    assert unlike_jobs.supervisor.calls == ["reasons"] * 3  # once a request, as the core is down


def test_the_command_prints_page_by_page_what_it_would_print_at_once(unlike_jobs, tmp_path):
    cli = Cli(tmp_path)
    cli.env["RAYKORN_URL"] = unlike_jobs.address
    (whole,) = map(json.loads, unlike_jobs.pages("?all=1&tasks=1000"))
    assert cli.run("jobs", "--all", "--json").stdout == json.dumps(whole, indent=2) + "\n"
    unlike_jobs.add(range(1, 61), done=True)
    assert cli.run("jobs", "--json").stdout == "[]\n"


def test_a_large_job_is_printed_a_page_at_a_time(served, tmp_path):
    served.add([1], tasks=2001, done=True)
    cli = Cli(tmp_path)
    cli.env["RAYKORN_URL"] = served.address
    with served.api() as api:
        whole = api.whole_job("1")
    assert [task["id"] for task in whole["tasks"]] == [f"job-1.{n}" for n in range(2001)]
    assert cli.run("job", "--json", "1").stdout == json.dumps(whole, indent=2) + "\n"
    assert cli.run("wait", "--json", "1").stdout == json.dumps([whole], indent=2) + "\n"


def test_following_a_job_fetches_no_page_of_tasks_that_have_been_read(served):
    served.add([1], tasks=3500)
    served.journal.commit(0, Changes(tasks=[task(1, n, done=True) for n in range(1, 3500)]))
    fetched = []

    def on_poll(job):
        fetched.append(job.tasks[0].id)
        if len(fetched) == 6:
            served.journal.commit(0, Changes(tasks=[task(1, 0, done=True)]))

    with served.api() as api:
        assert list(LogReader(api, "1", on_poll=on_poll).follow()) == []
    assert fetched == [f"job-1.{n}" for n in (0, 1000, 2000, 3000, 0, 0, 0)]


def test_yunikorns_long_lists_are_put_together_from_the_cores_pages(served):
    class Core:
        async def application_ids(self, *_):
            return ["a", "b", "gone", "gone", "c"]

        async def applications_page(self, partition, state, ids):
            return [{"applicationID": id} for id in ids[:2] if id != "gone"], len(ids[:2])

        async def nodes_page(self, partition, after):
            return [{"nodeID": name} for name in "abc" if name > after][:2]

    served.supervisor.core = Core()
    for path, key in (("applications/active", "applicationID"), ("nodes", "nodeID")):
        with served.send(path, prefix="/ws/v1/partition/default/") as connection:
            assert json.load(connection.getresponse()) == [{key: name} for name in "abc"]


def test_a_reply_above_its_bound_is_refused(unlike_jobs, monkeypatch):
    monkeypatch.setattr(spool, "MAX_SPOOLED", 20_000)
    monkeypatch.setattr(replies, "MAX_REPLY", 2000)
    with unlike_jobs.api() as api:
        for path in ("/jobs?all=1&tasks=1000", "/jobs/21"):
            with pytest.raises(BadInput, match="the reply would be larger than"):
                api.call("GET", path)


def test_cancel_works_during_listings_and_an_abandoned_one_stops(served, small_slices, monkeypatch):
    served.add([1])
    served.add(range(2, 50), tasks=30, done=True)
    view, listed, may_go_on = jobs.task_view, [], threading.Event()

    def slow_view(cluster, job, *more):
        listed.append(job.number)
        may_go_on.wait(HANG_TIMEOUT)
        return view(cluster, job, *more)

    def tasks_on_the_loop():
        return served.on_loop(lambda: len(asyncio.all_tasks()))

    monkeypatch.setattr(jobs, "task_view", slow_view)
    idle = tasks_on_the_loop()
    try:
        with ExitStack() as connections, served.api() as api:
            for started in range(1, READERS + 1):
                connections.enter_context(served.send("/jobs?all=1&tasks=1000&after=1"))
                eventually(lambda started=started: len(listed) == started)
            assert api.job("1", limit=0)["state"] == "pending"  # as the command checks first
            assert api.cancel("1")
            assert served.supervisor.calls[-1] == "control"
        eventually(lambda: tasks_on_the_loop() == idle)
    finally:
        may_go_on.set()
    assert set(listed) == {2}


def test_cancel_waits_for_a_shim_that_is_starting_and_not_for_one_that_fails(served):
    served.add([1])
    with served.api() as api:
        served.supervisor.refusals = [StillStarting("the shim is still starting")] * 3
        assert api.cancel("1")
        served.supervisor.refusals = [Unavailable("the shim is not running")]
        with pytest.raises(Unavailable, match="is not running"):
            api.cancel("1")
    assert served.supervisor.calls.count("control") == 5


def test_long_polls_share_one_query_and_end_with_their_connections(served):
    served.add(range(1, 101))
    queries = []

    def reads_of_jobs(after_checks):
        checks = queries.count("PRAGMA data_version")
        eventually(lambda: queries.count("PRAGMA data_version") >= checks + after_checks)
        return sum("jobs" in query for query in queries)

    with ExitStack() as connections:
        for number in range(1, 101):
            connections.enter_context(served.send(f"/jobs/{number}?wait=60"))
        eventually(lambda: served.waiting() == 100)
        served.on_loop(served.service.endings.check)
        served.on_loop(
            lambda: served.service.journal._db.connection.set_trace_callback(queries.append)
        )
        assert reads_of_jobs(after_checks=3) == 0
        served.add([101])
        assert (reads_of_jobs(after_checks=3), served.waiting()) == (1, 100)
    eventually(lambda: served.waiting() == 0, timeout=50)  # sooner than their `wait`


def test_a_long_poll_ends_when_its_job_or_task_does_and_no_other(served):
    served.add([1, 2], tasks=2)

    def poll(id):
        with served.api() as api:
            return api.job(id, wait=60)

    with ThreadPoolExecutor() as threads:
        first, second, whole, other = (threads.submit(poll, id) for id in ("1.0", "1.1", "1", "2"))
        eventually(lambda: served.waiting() == 4)
        served.journal.commit(0, Changes(tasks=[task(1, 0, done=True)]))
        assert (first.result(50)["tasks"][0]["state"], served.waiting()) == (SUCCEEDED, 3)
        served.add([1], tasks=2, done=True)
        assert (second.result(50)["state"], whole.result(50)["state"]) == (SUCCEEDED, SUCCEEDED)
        assert served.waiting() == 1
        served.add([2], tasks=2, done=True)
        assert other.result(50)["finished"]
