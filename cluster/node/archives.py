"""A working directory as a zip file that keeps its files' modes and modification times.

Zip's own times are local and rounded to two seconds, so an entry's comment has the exact one.
"""

import os
import re
import stat
import time
import zipfile
from pathlib import Path

NO_TIME = (1980, 1, 1, 0, 0, 0)  # what an entry has if it was given none


def add(files: zipfile.ZipFile, path: Path, name: str) -> None:
    status = path.stat()
    is_folder = stat.S_ISDIR(status.st_mode)
    entry = zipfile.ZipInfo(f"{name}/" if is_folder else name)
    entry.external_attr = (status.st_mode & 0o777) << 16
    entry.comment = b"mtime_ns=%d" % status.st_mtime_ns
    content = b"" if is_folder else path.read_bytes()
    files.writestr(entry, content, zipfile.ZIP_DEFLATED, compresslevel=1)


def unpack(archive: Path, target: Path) -> None:
    """It takes any zip file, such as one from Ray's client."""
    with zipfile.ZipFile(archive) as files:
        # `extract` keeps every name within the target.
        extracted = [(entry, files.extract(entry, target)) for entry in files.infolist()]
    for entry, path in extracted:  # only now, since adding a file changes its folder's time
        if mode := entry.external_attr >> 16 & 0o777:
            # The node's user must be able to read the copy, and to remove it.
            os.chmod(path, mode | (stat.S_IRWXU if entry.is_dir() else stat.S_IRUSR))
        if exact := re.fullmatch(rb"mtime_ns=(-?[0-9]{1,19})", entry.comment):
            os.utime(path, ns=(time.time_ns(), int(exact[1])))
        elif entry.date_time != NO_TIME:
            os.utime(path, (time.time(), time.mktime((*entry.date_time, 0, 0, -1))))
