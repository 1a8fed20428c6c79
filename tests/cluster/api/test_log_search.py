"""Searching a log, across its segments and gaps, and while it grows."""

from random import Random

import pytest

from raykorn.cluster.api import log_search
from raykorn.cluster.node.runner.logs import Log


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path, "job-1.0.1", "stdout")


@pytest.mark.parametrize("seed", range(10))
def test_searches_that_go_on_from_each_other_find_each_line_once(log, monkeypatch, seed):
    monkeypatch.setattr(log_search, "CHUNK", 64)
    monkeypatch.setattr(log_search, "MAX_MATCHES", 3)
    random = Random(seed)
    lines = ["".join(random.choices(["É", "x", ".*", " "], k=8)) + "\n" for _ in range(60)]
    data, matches, offset = "".join(lines).encode(), [], 0
    for start in range(0, len(data), 50):
        log.write(start, data[start : start + 50], cap=2**20)
        more = True
        while more:
            found = log_search.search(log, "é.*", offset)
            matches = [match for match in matches if match.offset < offset] + found.matches
            offset, more = found.next, found.more
    assert [match.text for match in matches] == [line[:-1] for line in lines if "É.*" in line]
    assert all(data[match.offset :].startswith(match.text.encode()) for match in matches)


def test_colours_are_not_part_of_the_text(log):
    log.write(0, b"\x1b[1;31mERROR\x1b[0m: bad row\n", cap=2**14)
    assert [one.text for one in log_search.search(log, "error: bad", 0).matches] == [
        "ERROR: bad row"
    ]
    assert log_search.search(log, "31m", 0).matches == []


def test_offsets_count_what_was_dropped_and_a_long_line_is_cut_around_its_match(log):
    data = b"first hit\n" + b"filler\n" * 9000 + b"a" * 999 + b"hit" + b"b" * 999 + b"\rhit \xff"
    log.write(0, data, cap=2**14)
    first, long, last = log_search.search(log, "HIT", 0).matches
    assert (first.offset, long.offset) == (0, data.index(b"aaa"))
    assert (long.text, last.text) == ("a" * 300 + "hit" + "b" * 300, "hit \ufffd")
