"""Failpoints for an actor's next starts. They are files, so only the cluster's owner sets them."""

from pathlib import Path
from typing import cast, get_args

from raykorn.actors.runtime.actor import Action, Failpoint


def set_failpoint(folder: Path, actor: str, failpoint: Failpoint) -> None:
    """Several for one actor are used in order, one by each start."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / actor).open("a") as file:
        print(*failpoint, file=file)


def take_failpoint(folder: Path, actor: str) -> Failpoint | None:
    path = folder / actor
    if not path.exists():
        return None
    first, _, rest = path.read_text().partition("\n")
    path.write_text(rest) if rest else path.unlink()
    step, _, action = first.strip().partition(" ")
    return Failpoint(step, cast(Action, action)) if action in get_args(Action) else None
