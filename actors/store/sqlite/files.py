"""Opens the journal's SQLite file, and turns failures to use it into errors for the user."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import psutil

from raykorn.actors.store.database import JournalError

LOCK_TIMEOUT = 10.0  # how long a connection waits for another to finish writing
WAL_SIZE_LIMIT = 8 * 2**20  # the write-ahead log shrinks back to this after a large commit
_NETWORK_FILESYSTEMS = (
    *("nfs", "cifs", "smb", "afs", "ceph", "lustre", "gpfs", "beegfs", "wekafs", "9p"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.ceph", "fuse.juicefs"),
)


def connect(path: Path, writable: bool) -> sqlite3.Connection:
    """Open a file that exists. The caller begins each transaction, and each commit is synced."""
    uri = f"{path.absolute().as_uri()}?mode={'rw' if writable else 'ro'}"
    db = sqlite3.connect(uri, uri=True, isolation_level=None, timeout=LOCK_TIMEOUT)
    if writable:
        try:
            db.execute("PRAGMA synchronous = FULL")
            db.execute(f"PRAGMA journal_size_limit = {WAL_SIZE_LIMIT}")
        except sqlite3.Error:
            db.close()
            raise
    return db


def writers_lock(path: Path) -> Path:
    """An empty file. To lock the journal itself would undo SQLite's own locks on it."""
    return path.with_name(f"{path.name}-lock")


def network_filesystem(path: Path) -> str:
    """The type of the filesystem that has this path, if that is not a local one."""
    folder = path.resolve().parent
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((mounts[above] for above in (folder, *folder.parents) if above in mounts), "")
    return kind if kind.startswith(_NETWORK_FILESYSTEMS) else ""


@contextmanager
def written_atomically(path: Path, mode: int) -> Iterator[Path]:
    """Yield an empty file with these permissions, and move it to `path` once it has been filled.

    Whenever the process dies, `path` holds either what it held before or the whole new database.
    """
    draft = path.with_suffix(".new")
    _remove_database(draft)  # left by a process that was killed here
    try:
        draft.touch(mode, exist_ok=False)
        yield draft
        _sync(draft)
        _remove_side_files(path)
        draft.replace(path)
        _sync(path.parent)
    finally:
        _remove_database(draft)


@contextmanager
def as_journal_error(action: str) -> Iterator[None]:
    """Raise a failure of SQLite, the disk or a record's decoding as `action: cause`."""
    try:
        yield
    except (sqlite3.Error, OSError, msgspec.DecodeError, UnicodeError) as error:
        raise JournalError(f"{action}: {error}") from error


def _remove_side_files(path: Path) -> None:
    """Remove the logs that SQLite keeps beside a database, before a new one takes its name.

    SQLite would apply the old database's logs to the new one, and so corrupt it.
    """
    for suffix in ("-wal", "-shm", "-journal"):
        path.with_name(path.name + suffix).unlink(missing_ok=True)


def _remove_database(path: Path) -> None:
    _remove_side_files(path)
    path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
