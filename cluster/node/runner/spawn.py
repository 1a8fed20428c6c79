"""Turns a start command into a process: its environment, its working directory and its program."""

from __future__ import annotations

import errno
import json
import os
import signal
import sys
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from .folder import UPLOADS, WORK, job_of

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

SHIPPED_CODE = Path(__file__).parents[2]  # the folder that `shipping.node_code` was written to
GRANT_VARIABLE = "RAYKORN_RAY_GRANT"  # read by `confine`
# A Ray program's RAY_RUNTIME_ENV_HOOK. A confined `ray.init` skips the hook. An unconfined one
# tries to import it as MODULE.x, and so fails with this text in its error.
UNCONFINED_ERROR = (
    "Raykorn cannot confine this program: write PYTHONPATH=yours:$PYTHONPATH, and no -I or -E.x"
)
_CATCHABLE_SIGNALS = [*map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})]


class Spawner:
    def __init__(self, folder: Path, node: str, raylet_env: dict[str, str]) -> None:
        self._folder = folder
        self._node = node
        self._node_env = _without_ray(raylet_env)  # every task inherits this
        # Only Ray programs inherit these.
        self._ray_env = {k: v for k, v in raylet_env.items() if k.startswith("RAY_")}

    def spawn(self, start: wire.Start, owner_env: dict[str, str], pipes: dict[int, int]) -> int:
        """Start the process in a new session, and return its pid.

        `pipes` has the write end for each of the task's descriptors. Raises an OSError whose text
        is for the user, and whose number is ENOENT only if the program was not found.
        """
        env = self._environment(start) | owner_env
        cwd = env["PWD"] = self._working_directory(start, env)
        command, stdin = start["command"], os.devnull
        if start["call"]:
            command = [sys.executable, str(SHIPPED_CODE / "call" / "call.py")]
            stdin = str(self._folder / UPLOADS / start["call"])
        try:
            self._enter(cwd)  # posix_spawn cannot set the child's directory
            return self._run(command, env, stdin, pipes)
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
        self, command: list[str], env: dict[str, str], stdin: str, pipes: dict[int, int]
    ) -> int:
        files: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, 0, stdin, os.O_RDONLY, 0)]
        files += [(os.POSIX_SPAWN_DUP2, pipe, descriptor) for descriptor, pipe in pipes.items()]
        name, program = command[0], None
        failure = f"cannot run {name!r} on node {self._node}"
        try:
            program = name if "/" in name else _which(name, env.get("PATH", os.defpath))
            if not program:
                raise OSError(errno.ENOENT, "command not found")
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

    def _environment(self, start: wire.Start) -> dict[str, str]:
        grant = start.get("grant")
        inherited = self._node_env | self._ray_env if grant else self._node_env
        env = inherited | start["env"]
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(self._device_name, start["devices"]))
        if grant:
            # The driver compares these checksums with its own environment, and passes the
            # variables that differ on to its workers.
            checksums = {name: zlib.crc32(os.fsencode(value)) for name, value in inherited.items()}
            variable: wire.RayGrantVariable = {**grant, "usual": checksums}
            env[GRANT_VARIABLE] = json.dumps(variable)
            env["RAY_ADDRESS"] = grant["address"]
            env["RAY_RUNTIME_ENV_HOOK"] = UNCONFINED_ERROR
            env["PYTHONPATH"] = ":".join(filter(None, [str(SHIPPED_CODE), env.get("PYTHONPATH")]))
        return env

    def _device_name(self, index: int) -> str:
        """Ray numbers the GPUs that the raylet can see, which may be only some of the node's."""
        visible = self._node_env.get("CUDA_VISIBLE_DEVICES", "").split(",")
        return visible[index] if visible[0] and index < len(visible) else str(index)

    def _working_directory(self, start: wire.Start, env: dict[str, str]) -> str:
        if start["working_dir"]:
            return str(self._folder / WORK / job_of(start["key"]))
        if start["cwd"]:
            return start["cwd"]
        fallbacks = (start["fallback_cwd"], env.get("HOME", ""), "/")
        return next(path for path in fallbacks if os.path.isdir(path) and os.access(path, os.X_OK))


def _which(name: str, path: str) -> str | None:
    """Like `shutil.which`, which takes three times as long."""
    candidates = (f"{folder or '.'}/{name}" for folder in path.split(":"))
    return next((c for c in candidates if os.access(c, os.X_OK) and not os.path.isdir(c)), None)


def _without_ray(env: dict[str, str]) -> dict[str, str]:
    """The node's environment as it was before Ray changed it, with none of our credentials."""
    env = {k: v for k, v in env.items() if not k.startswith(("RAY_", "RAYKORN_TOKEN", "SPT_NOENV"))}
    for name, added_by_ray in (("LD_PRELOAD", "/ray/core/"), ("PYTHONBREAKPOINT", "ray.util.")):
        kept = [part for part in env.pop(name, "").split(":") if part and added_by_ray not in part]
        if kept:
            env[name] = ":".join(kept)
    env.setdefault("PYTHONUNBUFFERED", "1")  # so that logs are live, and complete after a kill
    return env
