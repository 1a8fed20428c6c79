"""Faults set in advance for an actor's next start. They are files, so only the owner sets them."""

from pathlib import Path
from typing import cast, get_args

from raykorn.actors.shell import Action, Trap


def set_trap(folder: Path, actor: str, trap: Trap) -> None:
    """Traps for one actor spring in turn, one for each start."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / actor).open("a") as file:
        print(*trap, file=file)


def take_trap(folder: Path, actor: str) -> Trap | None:
    path = folder / actor
    if not path.exists():
        return None
    first, _, rest = path.read_text().partition("\n")
    path.write_text(rest) if rest else path.unlink()
    step, _, action = first.strip().partition(" ")
    return Trap(step, cast(Action, action)) if action in get_args(Action) else None
