"""Reads a log so that no cut of ours falls inside a UTF-8 character, and explains its gaps."""

import re
from pathlib import Path

from raykorn.cluster.node.runner.log_quota import AGE, FULL_DISK, TOTAL_CAP, LogQuota
from raykorn.cluster.node.runner.logs import Log

_REST_OF_CHARACTER = re.compile(rb"[\x80-\xbf]{0,3}")
_UNFINISHED_CHARACTER = re.compile(
    rb"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z"
)
_LOSSES = {
    TOTAL_CAP: "was dropped or removed, because all logs together reached retention.total_log_size",
    FULL_DISK: "was dropped or removed, because the scheduler's disk was nearly full",
    AGE: "was removed, because it was older than retention.logs",
}


def loss(folder: Path, job: str) -> str:
    """Why some of a job's output is missing, other than for a stream's own cap. Empty if none is.

    Ask after reading the log, since a loss is recorded before it happens.
    """
    causes = LogQuota(folder).causes_of_loss(job)
    return "; ".join(f"output of {job} {_LOSSES[cause]}" for cause in causes)


def read(log: Log, offset: int, limit: int, *, is_cut: bool, has_ended: bool) -> tuple[int, bytes]:
    """Like `Log.read`. `is_cut` says that `offset` may be in the middle of a character.

    An unfinished character at the end is left for the next read, unless nothing can follow it. So
    the reads of a whole log, text or not, still add up to exactly its bytes.
    """
    start, data = log.read(offset, limit)
    while True:
        next_start, more = log.read(start + len(data), max(limit - len(data), 1))
        if not more or next_start > start + len(data) or len(data) >= limit:
            break
        data += more  # a character may span two segments
    if (is_cut or start > offset) and (rest := _REST_OF_CHARACTER.match(data)):
        start, data = start + rest.end(), data[rest.end() :]
    if (more or not has_ended) and (unfinished := _UNFINISHED_CHARACTER.search(data[-3:])):
        data = data[: -len(unfinished[0])]
    if more and not data and next_start > offset:  # the cap has dropped the rest of that character
        return read(log, next_start, limit, is_cut=True, has_ended=has_ended)
    return start, data
