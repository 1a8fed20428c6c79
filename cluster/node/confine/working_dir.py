"""Gives the workers an exact copy of the program's uploaded working directory.

Ray's own upload leaves files out, and loses modes and times. So we give Ray an archive to unpack on
each node, with a manifest from which the first worker there restores the rest.
"""

import fcntl
import json
import os
import stat
import sys
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from shutil import copyfileobj
from typing import NamedTuple

from . import private
from .grant import settings


class Entry(NamedTuple):
    path: str  # within the folder
    mode: int  # with the bits of the file's type
    mtime_ns: int
    source: str  # a file's name in the archive, or a link's target


def pack(folder: str, excludes: list[str], archive: str) -> None:
    """`excludes` are the program's own, from its runtime environment."""
    manifest: list[Entry] = []
    is_excluded = _exclusion(folder, excludes)
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as files:
        for path, status in [(folder, os.stat(folder)), *_walk(folder, is_excluded)]:
            name, mode, source = os.path.relpath(path, folder), status.st_mode, ""
            if stat.S_ISLNK(mode):
                source = os.readlink(path)
                if os.path.isabs(source) and Path(source).is_relative_to(folder):
                    source = os.path.relpath(source, os.path.dirname(path))
            elif path == sys.prefix and path != folder:  # `uv run` makes its environment here
                mode, source = stat.S_IFLNK, path
            elif stat.S_ISREG(mode):
                source = name if _ray_can_unpack(name) else f"{_manifest_name()}.{len(manifest)}"
                _add_file(files, path, source, mode)
            elif not stat.S_ISDIR(mode):
                continue  # a socket or a pipe cannot be copied
            manifest.append(Entry(name, mode, status.st_mtime_ns, source))
        files.writestr(_manifest_name(), json.dumps(manifest))


def restore() -> None:
    """Call this in a worker that Ray has started in the unpacked archive."""
    lock = os.open(".", os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.path.exists(_manifest_name()):
            root, *entries = (Entry(*e) for e in json.loads(Path(_manifest_name()).read_text()))
            for entry in entries:
                _create(entry)
            for entry in reversed(entries):  # a folder comes after its contents
                _set_attributes(entry)
            os.unlink(_manifest_name())
            _set_attributes(root)
    finally:
        os.close(lock)


def _exclusion(folder: str, excludes: list[str]) -> Callable[[Path], bool]:
    """What was uploaded always goes. Files that have been made since may be a whole data set.

    Ray's Jobs API sends workers none of those. For any other program, `.rayignore` decides.
    """
    with zipfile.ZipFile(settings()["upload"]) as upload:
        names = map(Path, upload.namelist())
        uploaded = {Path(folder, part) for name in names for part in (name, *name.parents)}
    ignore_file = Path(folder, ".rayignore")
    patterns = ignore_file.read_text("utf-8-sig").splitlines() if ignore_file.is_file() else []
    is_ignored = private.excluded_by(folder, patterns if settings()["ships_new_files"] else ["*"])
    is_excluded = private.excluded_by(folder, excludes)

    def is_left_out(path: Path) -> bool:
        is_new = path not in uploaded and str(path) != sys.prefix
        return is_excluded(path) or (is_new and is_ignored(path))

    return is_left_out


def _walk(folder: str, is_excluded: Callable[[Path], bool]) -> Iterator[tuple[str, os.stat_result]]:
    """All that is below the folder. Each folder comes before its contents."""
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if not is_excluded(Path(path)):
            status = os.lstat(path)
            yield path, status
            if stat.S_ISDIR(status.st_mode) and path != sys.prefix:
                yield from _walk(path, is_excluded)


def _ray_can_unpack(name: str) -> bool:
    """It skips a name that would be unsafe on Windows, and a node may have another encoding."""
    return name.isascii() and "\\" not in name and name[1:2] != ":"


def _add_file(files: zipfile.ZipFile, path: str, name: str, mode: int) -> None:
    with open(path, "rb") as source, files.open(name, "w", force_zip64=True) as target:
        copyfileobj(source, target)
    # A file may be needed before the manifest is applied, as the runtime environment is built.
    files.getinfo(name).external_attr = (mode | stat.S_IRUSR) << 16


def _create(entry: Entry) -> None:
    """A worker that was killed here may have done some of this."""
    if stat.S_ISDIR(entry.mode):
        os.makedirs(entry.path, exist_ok=True)
    elif os.path.lexists(entry.path):
        return
    elif stat.S_ISLNK(entry.mode):
        os.symlink(entry.source, entry.path)
    else:
        os.rename(entry.source, entry.path)


def _set_attributes(entry: Entry) -> None:
    os.utime(entry.path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
    if not stat.S_ISLNK(entry.mode):
        os.chmod(entry.path, stat.S_IMODE(entry.mode))


def _manifest_name() -> str:
    """It names the grant, so Ray never gives one job a copy that another's workers wrote to."""
    return f".raykorn-{settings()['group']}"
