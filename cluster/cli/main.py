"""The entry point of `raykorn`. It turns errors into messages and exit statuses."""

import io
import os
import sys


def main() -> None:
    try:
        _run()
    except KeyboardInterrupt:  # `_run` does the imports, so this covers Ctrl-C during them too
        sys.exit(130)


def _run() -> None:
    from raykorn.cluster.cli import completion
    from raykorn.cluster.cli.app import app
    from raykorn.cluster.cli.output import note
    from raykorn.protocol.errors import RaykornError

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A character that the locale lacks, say in a job's name, must not crash a command.
            stream.reconfigure(errors="replace")
    if instruction := os.environ.get(completion.VARIABLE):
        sys.exit(completion.answer(app, instruction))
    try:
        app()
    except RaykornError as error:
        note(str(error), "error")
        sys.exit(error.exit_status)
    except OSError as error:  # such as a full disk, or a folder that we may not read
        note(f"{error.filename or 'output'}: {error.strerror or error}", "error")
        os._exit(1)  # a normal exit would try the failed write again
