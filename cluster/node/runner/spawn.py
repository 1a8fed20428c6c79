"""Turns a start command into a process: its working directory, its program and its descriptors."""

from __future__ import annotations

import errno
import json
import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from .environment import SHIPPED_CODE, Environments
from .exported import CALL_PYTHON
from .folder import UPLOADS, WORK, job_of

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

# What each of a new process's descriptors is: a copy of one of ours, or a path to open.
Descriptors = Mapping[int, int | str]

TERMINAL_LEADER = Path(__file__).with_name("terminal_leader.py")
_CATCHABLE_SIGNALS = [*map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})]


class Spawner:
    """Its methods raise OSErrors whose text is for the user.

    The number of one is ENOENT only if the program was not found.
    """

    def __init__(self, folder: Path, node: str, environments: Environments) -> None:
        self._folder = folder
        self._node = node
        self.environments = environments

    def start_task(
        self, start: wire.Start, owner_env: dict[str, str], descriptors: Descriptors
    ) -> tuple[int, dict[str, str]]:
        """Returns the pid of the task's first process, and its environment."""
        try:
            env = self.environments.build(start) | owner_env
        except OSError as error:
            cause = f"cannot read its environment on node {self._node}: {error.strerror}"
            raise OSError(errno.EIO, cause) from None
        env["PWD"] = self._working_directory(start, env)
        command, uploads = start["command"], self._folder / UPLOADS
        python = env.pop(CALL_PYTHON, "")
        if start["call"]:
            python = python if os.access(python, os.X_OK) else sys.executable
            command = [python, str(SHIPPED_CODE / "call" / "call.py")]
            descriptors = {**descriptors, 0: str(uploads / start["call"])}
        elif ray_job := start.get("ray_job"):
            script = SHIPPED_CODE / "ray_job" / "entrypoint.py"
            command = [sys.executable, str(script), json.dumps(ray_job), str(uploads), *command]
        return self.spawn(command, env, descriptors), env

    def spawn(self, command: list[str], env: dict[str, str], descriptors: Descriptors) -> int:
        """Start a process in a new session, in the folder that `PWD` names. Returns its pid."""
        try:
            self._enter(env["PWD"])  # posix_spawn cannot set the child's directory
            return self._run(command, env, descriptors)
        finally:
            os.chdir("/")

    def _enter(self, cwd: str) -> None:
        failure = f"cannot enter {cwd!r} on node {self._node}"
        try:
            os.chdir(cwd)
        except OSError as error:
            number = errno.ENOTDIR if error.errno == errno.ENOENT else error.errno
            raise OSError(number, f"{failure}: {error.strerror}") from None
        except ValueError as error:
            raise OSError(errno.EINVAL, f"{failure}: {error}") from None

    def _run(self, command: list[str], env: dict[str, str], descriptors: Descriptors) -> int:
        files = [_file_action(*entry) for entry in {0: os.devnull, **descriptors}.items()]
        name, program = command[0], None
        failure = f"cannot run {name!r} on node {self._node}"
        try:
            program = name if "/" in name else _which(name, env.get("PATH", os.defpath))
            if not program:
                raise OSError(errno.ENOENT, "command not found")
            if _is_terminal(descriptors.get(0)):
                command = [sys.executable, "-I", "-S", str(TERMINAL_LEADER), program, *command]
                program = sys.executable
            return os.posix_spawn(
                program,
                command,
                env,
                file_actions=files,
                setsid=True,
                setsigmask=(),  # Ray's workers block and ignore signals that a task must get
                setsigdef=_CATCHABLE_SIGNALS,
            )
        except OSError as error:
            cause = error.strerror
            if error.errno == errno.ENOEXEC:
                cause = "a script needs a first line such as #!/bin/sh"
            elif error.errno == errno.ENOENT and program and os.path.exists(program):
                cause = "the interpreter in its first line is missing, or that line ends in CRLF"
            raise OSError(error.errno, f"{failure}: {cause}") from None
        except ValueError as error:
            raise OSError(errno.EINVAL, f"{failure}: {error}") from None

    def _working_directory(self, start: wire.Start, env: dict[str, str]) -> str:
        if start["working_dir"]:
            return str(self._folder / WORK / job_of(start["key"]))
        if start["cwd"]:
            return start["cwd"]
        fallbacks = (start["fallback_cwd"], env.get("HOME", ""), "/")
        return next(path for path in fallbacks if os.path.isdir(path) and os.access(path, os.X_OK))


def exit_code_for(error: OSError) -> int:
    """What a shell gives for a command that it cannot start."""
    return 127 if error.errno == errno.ENOENT else 126


def _is_terminal(source: int | str | None) -> bool:
    return isinstance(source, str) and source.startswith("/dev/pts/")


def _file_action(descriptor: int, source: int | str) -> tuple[object, ...]:
    if isinstance(source, int):
        return os.POSIX_SPAWN_DUP2, source, descriptor
    # The child opens a terminal itself, which makes that its controlling terminal.
    mode = os.O_RDWR if _is_terminal(source) else os.O_RDONLY
    return os.POSIX_SPAWN_OPEN, descriptor, source, mode, 0


def _which(name: str, path: str) -> str | None:
    """Like `shutil.which`, which takes three times as long."""
    candidates = (f"{folder or '.'}/{name}" for folder in path.split(":"))
    return next((c for c in candidates if os.access(c, os.X_OK) and not os.path.isdir(c)), None)
