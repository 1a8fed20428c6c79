"""A capped log keeps its beginning and its end, with each byte at its own offset."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raykorn.cluster.node.runner.logs import Log

CAP = 64
WHOLE = bytes(range(256)) * 4


def kept(log):
    """Each byte that the log has, by its offset."""
    found, offset = {}, 0
    while True:
        start, data = log.read(offset, 7)
        if not data:
            return found
        found |= dict(enumerate(data, start))
        offset = start + len(data)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([0, 0, 0, -5, 9]), st.integers(1, 40)), max_size=20))
def test_repeats_and_gaps_never_misplace_a_byte_or_exceed_the_cap(tmp_path_factory, writes):
    log, end = Log(tmp_path_factory.mktemp("logs"), "job-1.0.1", "stdout"), 0
    for skip, length in writes:
        start = max(end + skip, 0)
        log.write(start, WHOLE[start : start + length], CAP)
        end = max(end, start + length)
        found = kept(log)
        assert all(byte == WHOLE[offset] for offset, byte in found.items())
        assert (log.end(), max(found)) == (end, end - 1)
        assert len(found) <= CAP


@pytest.mark.parametrize(("size", "lost"), [(CAP, []), (CAP + 1, list(range(32, 40)))])
def test_nothing_is_dropped_until_the_cap_and_then_only_from_the_middle(tmp_path, size, lost):
    log = Log(tmp_path, "job-1.0.1", "stdout")
    log.write(0, WHOLE[:size], CAP)
    assert sorted(set(range(size)) - kept(log).keys()) == lost
