"""Who may take the lease and when, and moves that go wrong. These need no Ray."""

import asyncio
import json
import socket
import sqlite3
from contextlib import closing

import pytest

from raykorn.actors.store.journal import Journal, JournalError
from raykorn.actors.store.postgres import connections, schema
from raykorn.actors.store.postgres import lease as rows
from raykorn.actors.store.postgres.lease import Lease
from raykorn.actors.store.prepare import prepare_journal
from raykorn.actors.store.records import ON_A_NODE, Changes, Stage, Task
from raykorn.cluster.api.tokens import Tokens
from raykorn.cluster.launch import journal_location, journal_move, leadership
from raykorn.cluster.launch.journal_keeper import JournalKeeper
from raykorn.cluster.launch.leadership import LEASE, Deposed, Leadership, Watch
from raykorn.cluster.launch.settings import read_queues
from raykorn.cluster.launch.takeover import Takeover
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import BadInput
from raykorn.protocol.launch import LaunchConfig
from tests.actors.store.test_journal import job
from tests.postgres import with_password
from tests.support import reserved_port

HELD = Lease(1, 5, True, "elsewhere:/state (1)", "", False)


@pytest.fixture
def url(postgres):
    return with_password(postgres.new_database())


@pytest.fixture
def address(url):
    schema.prepare(address := connections.log_in(url))
    return address


@pytest.fixture
def folder(tmp_path):
    def folder(name):
        (state := StateDir(tmp_path / name)).create()
        return state

    return folder


def quietly(text):
    pass


def test_a_lease_lapses_only_once_it_has_been_watched_standing_still():
    watch, ticks = Watch(), int(2 * LEASE)
    assert not any(watch.has_lapsed(HELD, tick / 2) for tick in range(ticks))
    renewed = HELD._replace(renewals=6)
    assert (watch.has_lapsed(renewed, 10), watch.is_renewed) == (False, True)
    assert not watch.has_lapsed(renewed, 1000), "the database may have been frozen meanwhile"
    assert [watch.has_lapsed(renewed, 1000 + tick / 2) for tick in range(1, ticks)][-2]
    assert Watch().has_lapsed(HELD._replace(is_held=False), 0)


def test_a_live_leader_is_not_deposed_even_from_a_namesake_and_a_dead_one_is(address, monkeypatch):
    async def scenario():
        first, second = (Leadership(address, f"localhost:/state ({id})") for id in "12")
        await first.acquire(None, quietly)
        keeping = asyncio.create_task(first.keep())
        with pytest.raises(BadInput, match=r"localhost:/state \(1\) leads this cluster"):
            await second.acquire(None, quietly)
        keeping.cancel()
        monkeypatch.setattr(leadership, "LEASE", 0.5)
        await second.acquire(None, quietly)
        with pytest.raises(Deposed):
            await first.renew()
        await first.release()
        assert (first.is_held, rows.read(address).is_held) == (False, True)

    asyncio.run(scenario())


def test_a_standby_is_ready_again_once_the_database_answers_though_its_leader_is_dead(
    postgres, address
):
    async def scenario():
        await Leadership(address, "dead:/state (1)").acquire(None, quietly)
        postgres.crash()
        obstacles = asyncio.Queue()
        standby = Leadership(address, "standby:/state (2)")
        waiting = asyncio.create_task(standby.stand_by("", None, obstacles.put_nowait))
        try:
            assert "the journal postgresql://" in await obstacles.get()
        finally:
            await asyncio.to_thread(postgres.start)
        while await asyncio.wait_for(obstacles.get(), 3 * LEASE):
            pass
        assert not standby.is_held
        waiting.cancel()

    asyncio.run(scenario())


def test_a_tie_to_the_lease_does_not_cover_a_task_that_has_no_fence(address, folder):
    def store(stage, fence_after):
        with closing(Journal.open(address)) as journal:
            tasks = [Task(1, 0, 1, stage, 0.0, fence_after=fence_after)]
            journal.commit(journal.next_epoch("shim"), Changes([job(1)], tasks))

    def takeover():
        return Takeover(folder("own"), LaunchConfig(), Leadership(address, "own"))

    with socket.create_server(("127.0.0.1", 0)) as head:
        ray, here = "{}:{}".format(*head.getsockname()), f"{socket.gethostname()}:/state (1)"
        lease = HELD._replace(ray=ray, holder=here, ties_tasks=True)
        for stage in ON_A_NODE:
            store(stage, 0.0)
            with pytest.raises(BadInput, match="tasks may still run"):
                asyncio.run((standby := takeover())._check(True, lease))
        for stage, fence_after in ((Stage.WAITING, 0.0), (Stage.RUNNING, 60.0)):
            store(stage, fence_after)
            asyncio.run(standby._check(True, lease))
            asyncio.run(takeover()._check(True, lease))


def test_only_a_person_may_take_over_from_a_ray_cluster_that_is_out_of_reach(address, folder):
    def check(is_standby, **lease):
        takeover = Takeover(folder("own"), LaunchConfig(), Leadership(address, "own"))
        asyncio.run(takeover._check(is_standby, HELD._replace(**lease)))
        return takeover.warnings

    here, closed = f"{socket.gethostname()}:/state (1)", f"127.0.0.1:{reserved_port()}"
    assert check(True, ray=closed, holder=here) == check(True, ray=closed, ties_tasks=True) == []
    with pytest.raises(BadInput, match="take over with a plain `up`"):
        check(True, ray=closed)
    assert "they will now run twice" in check(False, ray=closed)[0]
    with socket.create_server(("127.0.0.1", 0)) as head, pytest.raises(BadInput, match="join that"):
        check(False, ray="{}:{}".format(*head.getsockname()), holder=here)


def test_a_standby_keeps_its_leaders_isolation_and_rides_out_an_outage(postgres, url, folder):
    def keeper(name, **settings):
        config = LaunchConfig(journal=url, **settings)
        return JournalKeeper(folder(name), config, None, print), config

    async def scenario(listener):
        leader, config = keeper("leader", isolation={"run_as_submitter": True})
        await leader.prepare()
        await leader.lead(quietly)
        await leader.open(queues := read_queues(config)[0])
        await leader.close()
        wrong, _ = keeper("wrong", backend="simulated")
        await wrong.prepare()
        with pytest.raises(BadInput, match="the leader has `backend: ray`"):
            await wrong.stand_by(listener, quietly)
        standby, config = keeper("standby")
        await standby.prepare()
        await standby.stand_by(listener, quietly)
        postgres.crash()
        opening = asyncio.create_task(standby.open(queues))
        while not standby.problem:
            await asyncio.sleep(0.05)
        await asyncio.to_thread(postgres.start)
        await opening
        await standby.close()
        assert config.isolation.run_as_submitter

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(scenario(listener))


def test_each_leaders_own_token_works_on_the_next_until_its_file_is_replaced(address, folder):
    first, second = folder("first"), folder("second")
    Tokens(first, address)
    old = f"Bearer {first.token.read_text()}"
    assert Tokens(second, address).for_header(old).role == "admin"
    first.token.unlink()
    first.path.rename(moved := first.path.with_name("moved"))
    assert Tokens(StateDir(moved), address).for_header(old) is None


@pytest.fixture
def used(folder):
    prepare_journal((state := folder("used")).journal)
    with closing(Journal.open(state.journal)) as journal:
        journal.commit(0, Changes([job(1)], settings=read_queues(LaunchConfig())[0]))
    return state


def test_a_move_that_fails_or_is_interrupted_can_be_run_again(used, url, monkeypatch):
    with closing(sqlite3.connect(used.journal)) as reader, monkeypatch.context() as patch:
        patch.setattr("raykorn.actors.store.sqlite.files.LOCK_TIMEOUT", 0.01)
        reader.execute("SELECT * FROM jobs").fetchall()
        with pytest.raises(JournalError, match="cannot move the journal"):
            journal_move.move(used, url, None, quietly)
    assert journal_location.locate(used) == used.journal
    with monkeypatch.context() as patch:
        patch.setattr(journal_move, "retire", lambda path: None)
        journal_move.move(used, url, None, quietly)
    assert journal_move.move(used, url, None, quietly).jobs == 1
    assert (used.journal.exists(), (used.path / "journal.moved.db").exists()) == (False, True)


@pytest.mark.parametrize("record", ["ray", "joined"])
def test_a_move_says_where_the_tasks_that_were_kept_run(used, url, address, folder, record):
    with closing(Journal.open(used.journal)) as journal:
        journal.commit(0, Changes(tasks=[Task(1, 0, 1, Stage.RUNNING, 0.0, fence_after=60.0)]))
    with socket.create_server(("127.0.0.1", 0)) as head:
        ray = "{}:{}".format(*head.getsockname())
        kept = {"address": ray, "temp": "", "backend": "ray", "nodes": []}
        getattr(used, record).write_text(json.dumps(kept))
        journal_move.move(used, url, None, quietly)
        other = folder("other")
        takeover = Takeover(other, LaunchConfig(), Leadership(address, other.identity))
        with pytest.raises(BadInput, match=f"tasks may still run on Ray at {ray}"):
            asyncio.run(takeover.at_once(quietly))


def test_a_move_never_overwrites_a_journal_and_a_wrong_url_begins_none(
    used, url, folder, postgres, monkeypatch
):
    monkeypatch.setenv("PGPASSWORD", connections.split_password(url)[1]["password"])
    journal_move.move(used, url, None, quietly)
    with pytest.raises(BadInput, match="already"):
        journal_move.move(used, url.replace("postgresql:", "postgres:"), None, quietly)
    prepare_journal((other := folder("other")).journal)
    with pytest.raises(BadInput, match="has a journal already, of the cluster"):
        journal_move.move(other, url, None, quietly)
    with pytest.raises(BadInput, match="does not have this state folder's cluster"):
        journal_location.prepare(used, empty := postgres.new_database(), None)
    assert journal_move.move(used, empty, None, quietly).jobs == 1
    with pytest.raises(BadInput, match="has been moved away"):
        journal_location.prepare(folder("new"), url, None)
