"""A program that prepares a journal under a fault, for test_migrations.py.

upgrade.py kill JOURNAL         SIGKILL a migration at each step in turn, in copies of the folder
upgrade.py full JOURNAL BYTES   let no file grow beyond BYTES, as on a full disk
upgrade.py unprivileged JOURNAL obey file permissions, even when run by root
"""

import ctypes
import os
import resource
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

from raykorn.actors.store.prepare import prepare_journal
from raykorn.actors.store.sqlite import files, migrations
from raykorn.protocol.errors import RaykornError

# A second migration, of several statements. The tiny cache makes SQLite write uncommitted pages to
# the log, as it does in a large journal.
ADD_NOTES = migrations.Migration(
    (
        "PRAGMA cache_size = 1",
        "CREATE TABLE notes (job INTEGER, body BLOB)",
        "INSERT INTO notes SELECT number, zeroblob(20000) FROM jobs",
    ),
    needed_for_reading=True,
)


def kill_after_change(number, folder):
    """Kill this process as soon as a line of the migration makes the nth change to the folder.

    What a kill leaves depends only on the files, so the other lines would add nothing.
    """
    changes, seen = count(), None

    def trace(frame, event, _):
        nonlocal seen
        if frame.f_code.co_filename not in (migrations.__file__, files.__file__):
            return None
        sizes = {file.name: file.stat().st_size for file in os.scandir(folder)}
        if sizes != seen and next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        seen = sizes
        return trace

    sys.settrace(trace)


def kill_at_each_step(journal):
    """Leaves folders named 0, 1, 2... beside the journal's, as each kill left them."""
    migrations.MIGRATIONS += (ADD_NOTES,)
    migrations.FORMAT += 1
    for number in count():
        folder = shutil.copytree(journal.parent, journal.parent.with_name(str(number)))
        if not (child := os.fork()):
            kill_after_change(number, folder)
            for old_format in range(1, migrations.FORMAT):
                migrations.migrate(folder / journal.name, old_format)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            sys.exit(status)


def drop_own_capabilities():
    header, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, no_capabilities) == 0


if __name__ == "__main__":
    fault, journal = sys.argv[1], Path(sys.argv[2])
    if fault == "kill":
        kill_at_each_step(journal)
    elif fault == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[3]),) * 2)
    else:
        drop_own_capabilities()
    try:
        prepare_journal(journal)
    except RaykornError as error:
        sys.exit(str(error))
