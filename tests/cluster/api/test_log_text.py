"""Wherever a log is cut, by the size cap, a segment or a read, its pieces are whole characters."""

import random

import pytest

from raykorn.cluster.api import log_text
from raykorn.cluster.node.runner.logs import Log

CAP = 1024


def read_on(log, offset, limit, has_ended, is_cut=False):
    """The pieces up to the log's end, each with its offset."""
    pieces = []
    while (piece := log_text.read(log, offset, limit, is_cut=is_cut, has_ended=has_ended))[1]:
        pieces.append(piece)
        offset, is_cut = piece[0] + len(piece[1]), False
    return pieces


@pytest.mark.parametrize("seed", range(60))
def test_text_is_read_in_whole_characters_as_it_is_written(tmp_path, seed):
    chance, log = random.Random(seed), Log(tmp_path, "job-1.0.1", "stdout")
    whole = "".join(chance.choices("aé語😀\n", k=chance.choice([50, 300, 3000]))).encode()
    limit, written, offset, pieces = chance.randint(8, 700), 0, 0, []
    while written < len(whole):
        size = chance.choice([1, 7, 100, 2000])
        log.write(written, whole[written : written + size], CAP)
        written += size
        pieces += read_on(log, offset, limit, has_ended=written >= len(whole))
        offset = pieces[-1][0] + len(pieces[-1][1]) if pieces else 0
    assert offset == len(whole)
    pieces += read_on(log, chance.randrange(len(whole)), limit, has_ended=True, is_cut=True)
    for start, data in pieces:
        assert data.decode().encode() == whole[start : start + len(data)]


@pytest.mark.parametrize("seed", range(20))
def test_bytes_that_are_not_text_arrive_exactly(tmp_path, seed):
    chance, log = random.Random(seed), Log(tmp_path, "job-1.0.1", "stdout")
    whole = chance.randbytes(900) + b"\xf0\x9f"
    log.write(0, whole, CAP)
    assert b"".join(data for _, data in read_on(log, 0, chance.randint(8, 99), True)) == whole
