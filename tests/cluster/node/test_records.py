"""The runner's file of records: it survives a cut at any byte, and stays small."""

import time

from raykorn.cluster.node.runner import records
from raykorn.cluster.node.runner.folder import EXPIRE_AFTER, RECORDS
from raykorn.cluster.node.runner.records import Records

END = {"end": {"type": "Exited", "at": 1.0, "code": 0}}


def test_a_line_that_was_cut_short_spoils_neither_earlier_nor_later_ones(tmp_path):
    written = Records(tmp_path)
    written.add("before", {"grace": 1.0})
    size = (tmp_path / RECORDS).stat().st_size
    written.add("cut", END)
    written.close_slot("after")
    whole = (tmp_path / RECORDS).read_bytes()
    next_line = whole.rindex(b"\n")
    for cut in range(size, next_line):
        (tmp_path / RECORDS).write_bytes(whole[:cut] + whole[next_line:])
        found = Records(tmp_path)
        assert (found.attempts, list(found.closed)) == ({"before": {"grace": 1.0}}, ["after"])


def test_the_file_is_bounded_and_keeps_every_attempt_that_is_not_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_REMEMBERED", 100)
    monkeypatch.setattr(records, "MIN_COMPACTED_BYTES", 1000)
    written = Records(tmp_path)
    written.add("running", {"grace": 1.0})
    for key in map(str, range(3000)):
        written.add(key, END)
        written.forget([key])
        written.close_slot(key)
        assert (tmp_path / RECORDS).stat().st_size < 25_000
    found = Records(tmp_path)
    assert found.attempts == {"running": {"grace": 1.0}}
    assert list(found.forgotten) == list(found.closed) == list(map(str, range(2900, 3000)))


def test_a_forgotten_attempt_is_known_for_an_hour(tmp_path, monkeypatch):
    written, now = Records(tmp_path), time.time()
    written.add("key", END)
    written.forget(["key"])
    for later, is_known in ((EXPIRE_AFTER - 60, True), (EXPIRE_AFTER + 60, False)):
        monkeypatch.setattr(time, "time", lambda later=later: now + later)
        assert Records(tmp_path).knows("key") == is_known
