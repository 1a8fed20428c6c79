"""What a runner keeps on disk."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

SOCKET = "runner.sock"
STREAMS = {"stdout": 1, "stderr": 2}

Json = dict[str, Any]


def log_path(folder: Path, key: str, stream: str) -> Path:
    job, _, attempt = key.partition(".")
    return folder / "logs" / job / f"{attempt}.{stream}"


def recorded(folder: Path) -> Iterator[tuple[str, Json]]:
    """Each attempt on disk, with all that was noted of it."""
    for path in sorted((folder / "attempts").glob("*")):
        notes: Json = {}
        with suppress(OSError, ValueError):  # the last line may be torn
            for line in path.read_bytes().splitlines():
                notes |= json.loads(line)
        yield path.name, notes
