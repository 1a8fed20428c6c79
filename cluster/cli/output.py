"""Results go to standard output; progress and warnings to standard error."""

import json
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated

import msgspec
import typer

from raykorn.protocol.resources import from_units, show

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

MAX_WRAPPED_ROWS = 500  # wrapping is slow, so a longer table just overflows the screen

_STATE_COLOURS = {
    "running": "cyan",
    "succeeded": "green",
    "failed": "red",
    "crash-loop": "red",
    **dict.fromkeys(("pending", "starting", "restarting", "draining", "drained"), "yellow"),
}


def plain(text: object) -> str:
    """Escape control characters, so that a job's name cannot move the cursor or forge a row."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def print_json(value: object) -> None:
    """Bytes are JSON already. An iterator stands for a list, which is printed as it comes."""
    sys.stdout.writelines(_json_pieces(value, "\n"))
    print()


def _json_pieces(value: object, newline: str) -> Iterator[str]:
    """`newline` ends with the indent of the value's own line."""
    members: Iterable[tuple[str, object]]
    if isinstance(value, Iterator):
        brackets, members = "[]", (("", item) for item in value)
    elif isinstance(value, dict) and any(isinstance(item, Iterator) for item in value.values()):
        brackets, members = "{}", ((f"{json.dumps(key)}: ", item) for key, item in value.items())
    else:
        yield _indented(value).replace("\n", newline)
        return
    before = brackets[0]
    for label, item in members:
        yield f"{before}{newline}  {label}"
        yield from _json_pieces(item, f"{newline}  ")
        before = ","
    yield newline + brackets[1] if before == "," else brackets


def _indented(value: object) -> str:
    if isinstance(value, bytes):
        if value.isascii() and b"\x7f" not in value:
            return msgspec.json.format(value, indent=2).decode()
        value = json.loads(value)  # so that `json` escapes those characters
    try:  # with an indent, `json` encodes in pure Python, which is several times slower
        return msgspec.json.format(json.dumps(value), indent=2)
    except msgspec.DecodeError:  # a path that is not UTF-8
        return json.dumps(value, indent=2)


def note(text: str, label: str = "") -> None:
    """Print to standard error, with the label before each line."""
    colour = "red" if label == "error" else "yellow"
    prefix = typer.style(f"{label}: ", fg=colour) if label else ""
    for line in text.split("\n"):
        typer.echo(prefix + plain(line), err=True)


def warn(text: str) -> None:
    note(text, "warning")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns. A column that is empty in every row is left out."""
    cells = [[plain("" if cell is None else cell) for cell in row] for row in rows]
    kept = [n for n in range(len(header)) if not cells or any(row[n] for row in cells)]
    titles = [header[n] for n in kept]
    cells = [[row[n] for n in kept] for row in cells]
    widths = [max(map(len, column)) for column in zip(titles, *cells, strict=True)]
    total_width = sum(widths) + 2 * (len(widths) - 1)
    if total_width > screen_width() and len(cells) <= MAX_WRAPPED_ROWS:
        return _wrapped_table(titles, cells)

    def line(row: Sequence[str]) -> str:
        parts = []
        for n, cell in enumerate(row):
            if not cell and n < len(row) - 1:
                cell = "-"
            padding = " " * (widths[n] - len(cell))
            if titles[n] == "STATE" and cell in _STATE_COLOURS:
                cell = typer.style(cell, fg=_STATE_COLOURS[cell])
            parts.append(cell + padding)
        return "  ".join(parts).rstrip()

    return "\n".join([typer.style(line(titles), bold=True), *map(line, cells)])


def screen_width() -> int:
    """Unlimited for a file or a pipe, so that their lines are never wrapped."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def _wrapped_table(header: list[str], rows: list[list[str]]) -> str:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False)
    for name, *cells in zip(header, *rows, strict=True):
        can_wrap = any(" " in cell or "," in cell for cell in cells)
        grid.add_column(name, overflow="fold", no_wrap=not can_wrap)
    for row in rows:
        grid.add_row(*(Text(cell, _STATE_COLOURS.get(cell, "")) for cell in row))
    console = Console()
    with console.capture() as capture:
        console.print(grid)
    return capture.get().rstrip("\n")


def amounts(units: Mapping[str, float]) -> str:
    """Resources as the API reports them, as text such as `2 CPU, 4Gi memory`."""
    return show(from_units(units))


def show_hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 10 else f"{hours:.4f}".rstrip("0").rstrip(".")


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yields a function that shows a step: beside a spinner on a terminal, or else as a line."""
    if sys.stderr.isatty():
        from rich.console import Console

        with Console(stderr=True).status("") as status:
            yield status.update
        return
    last = ""

    def step(text: str) -> None:
        nonlocal last
        if text != last:
            last = text
            note(f"{text}...")

    yield step
