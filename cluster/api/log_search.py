"""Finds the lines of a log that have a text in them, ignoring case and colours."""

import re
from collections.abc import Iterator

from raykorn.cluster.node.runner.logs import Log
from raykorn.protocol.views import LogMatch, LogMatches

MAX_MATCHES = 500
CHUNK = 2**20  # a longer line is searched in pieces of about this size
CONTEXT = 300  # characters on each side of a match, in a long line

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


def search(log: Log, text: str, offset: int) -> LogMatches:
    """From this offset on. It blocks, for as long as it takes to read the log."""
    wanted, found = text.lower(), LogMatches([], offset, False)
    for start, block, is_whole in _blocks(log, offset):
        if wanted in _shown(block).lower():
            for raw in block.splitlines(keepends=True):
                line = _shown(raw)
                if (at := line.lower().find(wanted)) >= 0:
                    if len(found.matches) == MAX_MATCHES:
                        return LogMatches(found.matches, start, True)
                    near = line[max(at - CONTEXT, 0) : at + len(wanted) + CONTEXT]
                    found.matches.append(LogMatch(start, near.rstrip("\r\n")))
                start += len(raw)
        else:
            start += len(block)
        if is_whole:
            found.next = start
    return found


def _shown(data: bytes) -> str:
    return _ESCAPES.sub("", data.decode(errors="replace"))


def _blocks(log: Log, offset: int) -> Iterator[tuple[int, bytes, bool]]:
    """Runs of lines, each with its offset and whether it is finished. Only the last is not."""
    start, rest = offset, b""
    while (chunk := log.read(start + len(rest), CHUNK))[1]:
        at, data = chunk
        if at > start + len(rest) or len(rest) >= CHUNK:  # a gap, or a very long line
            yield start, rest, True
            start, rest = at, b""
        data = rest + data
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        yield start, data[:cut], True
        start, rest = start + cut, data[cut:]
    yield start, rest, False
