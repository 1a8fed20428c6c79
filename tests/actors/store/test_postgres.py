"""What is particular to the journal in PostgreSQL: outages, the lease, uploads and the password."""

import os
import pickle
import threading
from dataclasses import replace

import pytest

from raykorn.actors.store.journal import Journal, JournalError
from raykorn.actors.store.postgres import connections, lease, schema, uploads
from raykorn.actors.store.records import Changes
from raykorn.protocol.errors import BadInput
from tests.actors.store.test_journal import job, numbers
from tests.postgres import PASSWORD, with_password
from tests.support import eventually


def name_of(address):
    return address.url.rpartition("/")[2]


def test_a_crash_of_the_server_is_named_loses_nothing_and_is_ridden_out(postgres, database):
    journal = Journal.open(database)
    journal.commit(0, Changes([job(1)]))
    postgres.crash()
    try:
        with pytest.raises(
            JournalError, match=f"cannot write the journal {database.url}: .*refused"
        ):
            journal.commit(0, Changes([job(2)]))
    finally:
        postgres.start()
    assert eventually(lambda: numbers(journal)) == [1]


def test_a_restart_between_two_calls_fails_neither(postgres, database):
    journal = Journal.open(database)
    journal.commit(0, Changes([job(1)]))
    postgres.crash()
    postgres.start()
    assert numbers(journal) == [1]


def test_a_frozen_server_costs_one_timeout(postgres, database, monkeypatch):
    journal = Journal.open(database)
    journal.commit(0, Changes([job(1)]))
    with postgres.frozen(), monkeypatch.context() as patch:
        patch.setattr(connections, "TIMEOUT", 0.2)
        with pytest.raises(JournalError, match="did not answer within"):
            journal.commit(0, Changes([job(2)]))
        patch.setattr(connections.Pool, "_take_idle", lambda _: None)
        patch.setattr(connections, "TIMEOUT", 3600)
        with pytest.raises(JournalError, match="did not answer within"):
            journal.job(1)
    assert eventually(lambda: numbers(journal)) == [1]


def test_a_spell_in_which_the_database_is_read_only_is_ridden_out(postgres, database):
    journal = Journal.open(database)
    with connections.connected(database, "write") as connection:
        connection.execute("SET default_transaction_read_only = on")
    with pytest.raises(JournalError, match="read-only"):
        journal.commit(0, Changes([job(1)]))
    assert eventually(lambda: journal.next_epoch("shim")) == 1


def test_commits_are_synchronous_whatever_the_databases_default(postgres):
    url = postgres.new_database()
    postgres.sql(f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = off")
    with connections.connected(connections.log_in(with_password(url)), "read") as connection:
        assert connection.execute("SHOW synchronous_commit").fetchall() == [("on",)]


def test_of_two_who_saw_one_lease_only_one_takes_it_and_the_old_term_cannot_write(database):
    seen = lease.read(database)
    first = lease.take(database, seen, "first")
    assert lease.take(database, seen, "second") is None
    seen = lease.read(database)
    assert lease.renew(database, first) == []
    assert lease.take(database, seen, "second") is None
    second = lease.take(database, lease.read(database), "second")
    assert lease.renew(database, first) is None
    old, new = (Journal.open(replace(database, term=one.term)) for one in (first, second))
    for write in (lambda: old.next_epoch("shim"), lambda: old.commit(0, Changes([job(1)]))):
        with pytest.raises(JournalError, match="another scheduler has taken over"):
            write()
    assert (new.next_epoch("shim"), numbers(new)) == (1, [])


def test_a_leader_that_is_frozen_within_a_commit_is_deposed_and_its_commit_undone(database):
    old = Journal.open(database)
    taken = []

    def commit_slowly():
        with old._db.writing():
            old._db.put_jobs([job(1)])
            assert numbers(old) == [1]
            taker = threading.Thread(
                target=lambda: taken.append(lease.take(database, lease.read(database), "new"))
            )
            taker.start()
            taker.join()

    with pytest.raises(JournalError):
        commit_slowly()
    assert taken[0].term == 1
    assert eventually(lambda: [numbers(old)]) == [[]]


def test_an_upload_comes_back_whole_until_it_expires(database, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "PART_BYTES", 1000)
    contents = {"empty": b"", "used": os.urandom(2500), "kept": b"k", "old": b"o"}
    (tmp_path / "cache").mkdir()
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
        uploads.save(database, tmp_path / name)
        assert uploads.restore(database, copy := tmp_path / "cache" / name)
        assert copy.read_bytes() == data
    with connections.connected(database, "write") as connection:
        connection.execute("UPDATE uploads SET used = now() - interval '2 hours'")
    uploads.save(database, tmp_path / "empty")
    uploads.expire(database, in_use={"used"}, kept={"kept"}, after=3600)
    assert sorted(uploads.names(database)) == ["empty", "kept", "used"]
    assert not uploads.restore(database, tmp_path / "cache" / "old")


@pytest.mark.parametrize("source", ["url", "variable", "file"])
def test_the_password_may_come_in_any_way_and_is_in_no_address(
    postgres, source, tmp_path, monkeypatch
):
    url = postgres.new_database()
    (tmp_path / "pgpass").write_text(f"*:*:*:raykorn:{PASSWORD.replace(':', chr(92) + ':')}\n")
    (tmp_path / "pgpass").chmod(0o600)
    with monkeypatch.context() as patch:
        if source == "variable":
            patch.setenv("PGPASSWORD", PASSWORD)
        elif source == "file":
            patch.setenv("PGPASSFILE", str(tmp_path / "pgpass"))
        address = connections.log_in(with_password(url) if source == "url" else url)
    (tmp_path / "pgpass").unlink()
    assert schema.prepare(address) == ""
    assert (str(address), b"word" in pickle.dumps(address)) == (url, False)


def test_a_wrong_password_is_named_but_not_shown(postgres):
    url = postgres.new_database()
    with pytest.raises(JournalError, match="password authentication failed") as refusal:
        connections.log_in(url.replace("@", ":guess@"))
    assert "guess" not in str(refusal.value)


def test_a_newer_journal_and_another_encoding_are_refused(postgres, database):
    postgres.sql("UPDATE raykorn.journal SET format = 99", name_of(database))
    with pytest.raises(BadInput, match=r"has format 99.*Upgrade Raykorn"):
        schema.prepare(database)
    url = postgres.new_database("ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
    with pytest.raises(BadInput, match="has the encoding LATIN1; it must be UTF8"):
        schema.prepare(connections.log_in(with_password(url)))
