"""Results go to standard output; progress and warnings to standard error."""

import json
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from raykorn.protocol.resources import from_units, show

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_COLOURS = {
    "running": "cyan",
    "succeeded": "green",
    "failed": "red",
    "crash-loop": "red",
    **dict.fromkeys(("pending", "starting", "restarting", "draining", "drained"), "yellow"),
}


def plain(text: object) -> str:
    """Users' text stays text: a job's name cannot move the cursor or forge a row."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def note(text: str, label: str = "") -> None:
    prefix = typer.style(f"{label}: ", fg="red" if label == "error" else "yellow") if label else ""
    for line in text.split("\n"):
        typer.echo(prefix + plain(line), err=True)


def warn(text: str) -> None:
    note(text, "warning")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Columns that no row fills are left out."""
    cells = [[plain("" if cell is None else cell) for cell in row] for row in rows]
    used = [n for n in range(len(header)) if not cells or any(row[n] for row in cells)]
    widths = {n: max(len(row[n]) for row in [header, *cells]) for n in used}
    if sum(widths.values()) + 2 * (len(used) - 1) > screen_width() and len(cells) <= 500:
        return _folded([header[n] for n in used], [[row[n] for n in used] for row in cells])

    def line(row: Sequence[str]) -> str:
        parts = []
        for n in used:
            cell = row[n] or "-" * (n != used[-1])
            shown = (
                typer.style(cell, fg=_COLOURS[cell])
                if header[n] == "STATE" and cell in _COLOURS
                else cell
            )
            parts.append(shown + " " * (widths[n] - len(cell)))
        return "  ".join(parts).rstrip()

    return "\n".join([typer.style(line(header), bold=True), *map(line, cells)])


def screen_width() -> int:
    """Output that goes to a file or a pipe is never folded."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def _folded(header: list[str], rows: list[list[str]]) -> str:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False)
    for name, *cells in zip(header, *rows, strict=True):
        grid.add_column(
            name, overflow="fold", no_wrap=not any(" " in cell or "," in cell for cell in cells)
        )
    for row in rows:
        grid.add_row(*(Text(cell, _COLOURS.get(cell, "")) for cell in row))
    console = Console()
    with console.capture() as capture:
        console.print(grid)
    return capture.get().rstrip("\n")


def amounts(units: Mapping[str, float]) -> str:
    return show(from_units(units))


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal, and a line for each step elsewhere."""
    if sys.stderr.isatty():
        from rich.console import Console

        with Console(stderr=True).status("") as status:
            yield status.update
        return
    last = ""

    def step(text: str) -> None:
        nonlocal last
        if text != last:
            note(f"{(last := text)}...")

    yield step
