import io
import os
import sys


def main() -> None:
    try:
        _run()
    except KeyboardInterrupt:  # even while the commands are still being imported
        sys.exit(130)


def _run() -> None:
    from raykorn.cluster.cli.app import app
    from raykorn.cluster.cli.output import note
    from raykorn.protocol.errors import RaykornError

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # whatever the locale, a name cannot crash a list
    try:
        app()
    except RaykornError as error:
        note(str(error), "error")
        sys.exit(error.exit_status)
    except OSError as error:  # a full disk, a folder that we may not read
        note(f"{error.filename or 'output'}: {error.strerror or error}", "error")
        os._exit(1)  # a normal exit would try the failed write again
