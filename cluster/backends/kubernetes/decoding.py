"""Decodes the API server's JSON, however deeply it is nested.

Whoever creates a pod can nest its `managedFields` thousands of levels deep, which is more than
Python can even skip. One such pod must not make a whole list unreadable.
"""

import re
from functools import cache
from typing import Any, TypeVar

import msgspec

MAX_DEPTH = 100  # far deeper than any field that we read
_STRING_OR_BRACKET = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|([\[{])|([\]}])')

T = TypeVar("T")


def decode(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    decoder: msgspec.json.Decoder[T] = _decoder_for(kind)  # type: ignore[arg-type]
    try:
        return decoder.decode(data)
    except RecursionError:
        return decoder.decode(_cut_at_max_depth(bytes(data)))


@cache
def _decoder_for(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


def _cut_at_max_depth(data: bytes) -> bytes:
    """Each object or array at that depth is left empty."""
    kept, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(data):
        opens, closes = token.groups()
        depth += bool(opens)
        if depth == MAX_DEPTH and opens:
            kept.append(data[start : token.end()])
        elif depth == MAX_DEPTH and closes:
            start = token.start()
        depth -= bool(closes)
    return b"".join([*kept, data[start:]])
