"""Turns a start command into a process: its working directory, its program and its descriptors."""

from __future__ import annotations

import errno
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .environment import Environments
from .exported import CALL_PYTHON
from .folder import SHIPPED_CODE, UPLOADS, job_of
from .forking import CATCHABLE_SIGNALS, Descriptors, fork, is_terminal, open_mode
from .isolation import Isolation

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

Execute = Callable[[str, list[str], dict[str, str]], int]  # takes a program, its command and env

TERMINAL_LEADER = Path(__file__).with_name("terminal_leader.py").relative_to(SHIPPED_CODE)


class Spawner:
    """Its methods raise OSErrors whose text is for the user.

    The number of one is ENOENT only if the program was not found.
    """

    def __init__(self, folder: Path, node: str, environments: Environments) -> None:
        self._folder = folder
        self._node = node
        self.environments = environments

    def start_task(
        self,
        start: wire.Start,
        isolation: Isolation,
        owner_env: dict[str, str],
        descriptors: Descriptors,
    ) -> tuple[int, dict[str, str]]:
        """Returns the pid of the task's first process, and its environment."""
        try:
            env = self.environments.build(start, isolation.login) | owner_env
        except OSError as error:
            cause = f"cannot read its environment on node {self._node}: {error.strerror}"
            raise OSError(errno.EIO, cause) from None
        command, uploads = start["command"], self._folder / UPLOADS
        python = env.pop(CALL_PYTHON, "")
        if start["call"]:
            python = python if os.access(python, os.X_OK) else sys.executable
            command = [python, str(isolation.code / "call" / "call.py")]
            descriptors = {**descriptors, 0: str(uploads / start["call"])}
        elif ray_job := start.get("ray_job"):
            script = isolation.code / "ray_job" / "entrypoint.py"
            command = [sys.executable, str(script), json.dumps(ray_job), str(uploads), *command]
        return self.spawn(start, isolation, command, env, descriptors), env

    def spawn(
        self,
        start: wire.Start,
        isolation: Isolation,
        command: list[str],
        env: dict[str, str],
        descriptors: Descriptors,
    ) -> int:
        """Start a process of this attempt in a new session, and return its pid."""
        descriptors = {0: os.devnull, **descriptors}
        leader = isolation.code / TERMINAL_LEADER if is_terminal(descriptors[0]) else None

        def run(execute: Execute) -> int:
            cwd = _working_directory(start, isolation, env)
            self._enter(cwd)  # posix_spawn cannot set the child's directory
            return self._run(execute, command, env | {"PWD": cwd}, leader)

        if isolation.account or isolation.cgroup:
            return fork(isolation, descriptors, partial(run, os.execve))
        try:
            return run(partial(_posix_spawn, descriptors))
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

    def _run(
        self, execute: Execute, command: list[str], env: dict[str, str], leader: Path | None
    ) -> int:
        name, program = command[0], None
        failure = f"cannot run {name!r} on node {self._node}"
        try:
            program = name if "/" in name else _which(name, env.get("PATH", os.defpath))
            if not program:
                raise OSError(errno.ENOENT, "command not found")
            if leader:  # any Python will do, and the task's user may be unable to run ours
                can_run_ours = os.access(sys.executable, os.X_OK)
                python = sys.executable if can_run_ours else "/usr/bin/python3"
                command, program = [python, "-I", "-S", str(leader), program, *command], python
            return execute(program, command, env)
        except OSError as error:
            cause = error.strerror
            if error.errno == errno.ENOEXEC:
                cause = "a script needs a first line such as #!/bin/sh"
            elif error.errno == errno.ENOENT and program and os.path.exists(program):
                cause = "the interpreter in its first line is missing, or that line ends in CRLF"
            raise OSError(error.errno, f"{failure}: {cause}") from None
        except ValueError as error:
            raise OSError(errno.EINVAL, f"{failure}: {error}") from None


def _posix_spawn(
    descriptors: Descriptors, program: str, command: list[str], env: dict[str, str]
) -> int:
    return os.posix_spawn(
        program,
        command,
        env,
        file_actions=[_file_action(*entry) for entry in descriptors.items()],
        setsid=True,
        setsigmask=(),  # Ray's workers block and ignore signals that a task must get
        setsigdef=CATCHABLE_SIGNALS,
    )


def _working_directory(start: wire.Start, isolation: Isolation, env: dict[str, str]) -> str:
    if start["working_dir"]:
        return str(isolation.work / job_of(start["key"]))
    if start["cwd"]:
        return start["cwd"]
    fallbacks = (start["fallback_cwd"], env.get("HOME", ""), "/")
    return next(path for path in fallbacks if os.path.isdir(path) and os.access(path, os.X_OK))


def exit_code_for(error: OSError) -> int:
    """What a shell gives for a command that it cannot start."""
    return 127 if error.errno == errno.ENOENT else 126


def _file_action(descriptor: int, source: int | str) -> tuple[object, ...]:
    if isinstance(source, int):
        return os.POSIX_SPAWN_DUP2, source, descriptor
    return os.POSIX_SPAWN_OPEN, descriptor, source, open_mode(source), 0


def _which(name: str, path: str) -> str | None:
    """Like `shutil.which`, which takes three times as long."""
    candidates = (f"{folder or '.'}/{name}" for folder in path.split(":"))
    return next((c for c in candidates if os.access(c, os.X_OK) and not os.path.isdir(c)), None)
