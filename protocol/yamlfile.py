"""Reads the YAML that users write, within limits, and remembers each value's line.

Scalars stay text, so that the schema rather than YAML decides what `no`, `010` and `1:30` mean.
"""

import codecs
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from raykorn.protocol.errors import BadInput, quote

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 140
MAX_VALUES = 200_000  # counted with aliases expanded, and one for each 20 characters of long text

Place = tuple[str | int, ...]  # the keys and indexes that lead from the root to a value

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(slots=True)
class _Node:
    value: "str | list[_Node] | dict[str, _Node] | None"
    line: int  # from 1; for a value in a mapping, the line of its key
    size: int = 1  # what it counts toward MAX_VALUES, with all that it contains
    depth: int = 0  # the levels of nesting inside it

    def plain(self) -> Any:
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return self.value


class Document:
    """One parsed file. `data` is dicts, lists, text and None."""

    def __init__(self, text: str, source: str) -> None:
        self.source = source
        if len(text) > MAX_BYTES:
            raise _too_large(source)
        self._root = _Builder(source).build(text.removeprefix("\ufeff"))
        self.data = self._root.plain()

    def line(self, place: Iterable[str | int]) -> int:
        """The line of a value, or if it is missing, of the nearest value that would contain it."""
        node = self._root
        with suppress(LookupError, TypeError):
            for step in place:
                children: Any = None if isinstance(node.value, str) else node.value
                node = children[step]
        return node.line


def read_text(path: Path) -> str:
    """A file's text, from UTF-8 or from UTF-16 with a byte order mark."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: cannot read it: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise _too_large(str(path))
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None


def _too_large(source: str) -> BadInput:
    return BadInput(f"{source}: larger than the limit of {MAX_BYTES // 2**20} MiB")


class _Builder:
    """Builds nodes from the parser's events, and stops as soon as a limit is exceeded."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._anchors: dict[str, _Node] = {}
        self._values = 0  # counted so far, toward MAX_VALUES
        self._events: Iterator[Any] = iter(())

    def build(self, text: str) -> _Node:
        root = _Node(None, 1)
        try:
            self._events = iter(yaml.parse(text, Loader=_Loader))
            for event in self._events:
                if isinstance(event, yaml.NodeEvent):
                    node = self._node(event, 0)
                    if root.value is None:
                        root = node
                    elif node.value is not None:
                        raise self._error(node.line, "a second document; the file must hold one")
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except (yaml.YAMLError, UnicodeError):
            raise self._character_error(text) from None
        return root

    def _node(self, event: Any, depth: int) -> _Node:
        line = event.start_mark.line + 1
        before = self._values
        if isinstance(event, yaml.AliasEvent):
            if (target := self._anchors.get(str(event.anchor))) is None:
                raise self._error(line, f"the alias *{event.anchor} has no anchor before it")
            self._count(target.size, depth + target.depth, line)
            return _Node(target.value, line, target.size, target.depth)
        size = max(len(getattr(event, "value", "")) // 20, 1)
        self._count(size, depth, line)
        if isinstance(event, yaml.ScalarEvent):
            empty = not event.style and event.value in ("", "~", "null", "Null", "NULL")
            node = _Node(None if empty else event.value, line, size)
        else:
            children = []
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                children.append(self._node(child, depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = _Node(children if is_list else self._mapping(children), line)
            node.size = self._values - before
            node.depth = 1 + max((child.depth for child in children), default=0)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _mapping(self, children: list[_Node]) -> dict[str, _Node]:
        """`children` are keys and values in turn. A mapping's own keys override merged ones."""
        own: dict[str, _Node] = {}
        merged: dict[str, _Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                raise self._error(key.line, "a key must be plain text")
            if key.value == "<<":
                for part in reversed(value.value) if isinstance(value.value, list) else [value]:
                    if not isinstance(part.value, dict):
                        raise self._error(key.line, "<< merges only mappings")
                    merged.update(part.value)
            elif key.value in own:
                first = own[key.value].line
                raise self._error(key.line, f"{quote(key.value)} is already set on line {first}")
            else:
                own[key.value] = _Node(value.value, key.line, value.size, value.depth)
        return merged | own

    def _count(self, values: int, depth: int, line: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise self._error(line, f"more than {MAX_VALUES:,} values, with aliases expanded")
        if depth > MAX_DEPTH:
            raise self._error(line, f"nested more than {MAX_DEPTH} levels deep")

    def _character_error(self, text: str) -> BadInput:
        unprintable = (i for i, c in enumerate(text) if not (c.isprintable() or c.isspace()))
        index = next(unprintable, 0)
        line = text.count("\n", 0, index) + 1
        return self._error(line, f"the character {quote(text[index])} is not allowed")

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> BadInput:
        """Name the common mistakes plainly, since the parser's own words do not."""
        lines = text.splitlines() or [""]
        line = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
        cause = f"not valid YAML: {error.problem}"
        indentation = lines[line].removesuffix(lines[line].lstrip())
        if "\t" in indentation:
            cause = "a tab in the indentation; YAML needs spaces"
        elif lines[line].startswith("```"):
            cause = "a Markdown code fence; remove the lines with ```"
        elif nearby := [n for n in range(max(line - 1, 0), line + 1) if "\xa0" in lines[n]]:
            line, cause = nearby[0], "a no-break space, perhaps from a web page; type a plain one"
        elif "alias" in (error.context or ""):
            cause = "a * on its own must be quoted: '*'"
        return self._error(line + 1, cause)

    def _error(self, line: int, cause: str) -> BadInput:
        return BadInput(f"{self._source}:{line}: {cause}")
