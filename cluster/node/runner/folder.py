"""The files in a runner's folder: their names, how to read its records, and their expiry."""

from __future__ import annotations

import errno
import json
import os
import shutil
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

PROTOCOL = 2  # the version of the requests, replies and records in `protocol/runner.py`
ADOPTED_PROTOCOLS = (1, PROTOCOL)  # those of the runners that this release can work with
SOCKET, LOCK, RECORDS, RUNNERS = "runner.sock", "runner.lock", "records", "runners"
LOGS, UPLOADS, WORK, CODE, TMP = "logs", "uploads", "work", "code", "tmp"
USERS = "users"  # a link to `users_folder`
CGROUP = "cgroup"  # has the path of the runner's own, while that exists
ATTEMPTS, FORGOTTEN = "attempts", "forgotten"  # protocol 1 had a file for each attempt in these
FAILPOINT = "failpoint"  # written by `raykorn chaos`; see `Server._trigger_failpoint`
EXPIRE_AFTER = 3600.0
SHIPPED_CODE = Path(__file__).parents[2]  # the folder that `shipping.node_code` was written to


class Runner(NamedTuple):
    """One that has had this folder, and has killed what the one before it left."""

    generation: str  # of its node
    pid: int
    identity: str | None  # as `procfs.identity` gives it


def read_runners(folder: Path) -> list[Runner]:
    """Oldest first."""
    return [Runner(*line) for line in _json_lines(folder / RUNNERS)]


def add_runner(folder: Path, runner: Runner) -> None:
    with suppress(OSError), (folder / RUNNERS).open("a") as file:  # a full disk must not stop it
        file.write(f"\n{json.dumps(runner)}")


def users_folder(folder: Path, owner: str) -> Path:
    """`accounts.py` says what it holds. Not in $TMPDIR, which users may be unable to enter.

    Its name is random, so that no user can take it first.
    """
    path = Path(f"/tmp/raykorn-{owner}-users-{os.urandom(8).hex()}")
    with suppress(OSError):
        (folder / USERS).symlink_to(path)
    return (folder / USERS).readlink() if (folder / USERS).is_symlink() else path


def make_users_folder(path: Path) -> None:
    for folder in (path, path / CODE, path / WORK, path / TMP):
        folder.mkdir(mode=0o711, exist_ok=True)
        if not is_ours(folder):
            raise OSError(errno.EPERM, f"{folder} belongs to another user")
        folder.chmod(0o711)  # whatever the umask


def is_ours(folder: Path) -> bool:
    """Anyone can make a folder in /tmp, or a link to one."""
    with suppress(OSError):
        return folder.lstat().st_uid == os.geteuid()
    return False


def job_of(key: str) -> str:
    return key.partition(".")[0]


def uploads_of(start: wire.Start) -> tuple[str, ...]:
    """The digests of the uploads that must be on the node before this attempt starts."""
    modules = start["ray_job"]["py_modules"] if "ray_job" in start else {}
    named = (start["working_dir"], start["call"], start.get("environment"), *modules.values())
    return tuple(filter(None, named))


def read_records(folder: Path) -> Iterator[tuple[str, wire.AttemptRecord]]:
    """The key and the record of each attempt that has not been forgotten."""
    return iter(read_merged(folder)["attempts"].items())


def read_merged(folder: Path) -> wire.RecordLine:
    """All that the folder records, in either protocol, as one line with every field."""
    merged: wire.RecordLine = {"attempts": {}, "forgotten": {}, "closed": {}}
    for line in (*_protocol_1_lines(folder), *_json_lines(folder / RECORDS)):
        for key in line.get("forgotten", ()):
            merged["attempts"].pop(key, None)
        for key, record in line.get("attempts", {}).items():
            merged["attempts"].setdefault(key, {}).update(record)
        merged["forgotten"].update(line.get("forgotten", {}))
        merged["closed"].update(line.get("closed", {}))
    return merged


def _protocol_1_lines(folder: Path) -> Iterator[wire.RecordLine]:
    yield {"forgotten": {path.name: int(time.time()) for path in (folder / FORGOTTEN).glob("*")}}
    for path in sorted((folder / ATTEMPTS).glob("*")):
        yield {"attempts": {path.name: {}}}  # even an empty file blocks a start
        for record in _json_lines(path):
            yield {"attempts": {path.name: record}}


def _json_lines(path: Path) -> Iterator[Any]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # a kill or a full disk may have cut it short
                yield json.loads(line)


def remove_expired(folder: Path, in_use: Container[str]) -> None:
    """Remove what has not been used for an hour, but for the jobs and digests in `in_use`."""
    oldest_kept = time.time() - EXPIRE_AFTER
    for subfolder in (UPLOADS, WORK, LOGS, TMP):
        for path in (folder / subfolder).glob("*"):
            with suppress(OSError, RecursionError):  # a task can nest folders at will
                if path.name in in_use or path.stat().st_mtime >= oldest_kept:
                    continue
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
