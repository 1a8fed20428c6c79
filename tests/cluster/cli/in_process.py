"""Runs the `raykorn` command inside the test's process, which is far cheaper than a new one."""

import io
import json
import os
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from subprocess import CompletedProcess

import pytest

from raykorn.cluster.cli.main import main


class Cli:
    """Commands run in `folder`, with a state folder there and none of the tester's settings."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {"RAYKORN_STATE_DIR": str(folder / "state")}

    def run(self, *arguments, status=0):
        stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8") for _ in range(2))
        handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith(("RAYKORN_", "OTEL_"))]:
                patch.delenv(name)
            for name, value in self.env.items():
                patch.setenv(name, value)
            patch.chdir(self.folder)
            patch.setattr(sys, "argv", ["raykorn", *map(str, arguments)])
            patch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it
            patch.setattr(os, "_exit", sys.exit)
            try:
                with redirect_stdout(stdout), redirect_stderr(stderr):
                    main()
            except SystemExit as ended:
                returncode = ended.code or 0
            finally:  # `run` changes these
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                for number, handler in handlers.items():
                    signal.signal(number, handler)
        result = CompletedProcess(arguments, returncode, _text(stdout), _text(stderr))
        assert result.returncode == status, result
        return result

    def refuses(self, *arguments, status=2):
        """The one message of a command that must fail."""
        result = self.run(*arguments, status=status)
        (message,) = [line for line in result.stderr.splitlines() if not line.endswith("...")]
        assert (result.stdout, message[:7]) == ("", "error: ")
        return message

    def json(self, command, *arguments):
        return json.loads(self.run(command, "--json", *arguments).stdout)


def _text(stream):
    stream.seek(0)
    return stream.read()
