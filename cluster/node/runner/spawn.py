"""Turns an order into a process: its environment, its folder and its program."""

import errno
import json
import os
import signal
import sys
import zlib
from pathlib import Path

from .folder import UPLOADS, WORK, Json, job_of

CODE = Path(__file__).parents[2]  # as shipped
GRANT = "RAYKORN_RAY_GRANT"  # what `confine` needs to know
# Ray tries to import this, and so fails with it, in a program that `confine` has not reached.
TRIPWIRE = (
    "Raykorn cannot confine this program: write PYTHONPATH=yours:$PYTHONPATH, and no -I or -E.x"
)
_SIGNALS = [*map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})]


class Spawner:
    def __init__(self, folder: Path, node: str, raylets_env: dict[str, str]) -> None:
        self._folder = folder
        self._node = node
        self._inherited = _without_ray(raylets_env)
        self._ray_settings = {k: v for k, v in raylets_env.items() if k.startswith("RAY_")}

    def spawn(self, order: Json, mark: dict[str, str], outputs: dict[int, int]) -> int:
        """Raises an OSError whose text is for the user."""
        env = self._environment(order) | mark
        cwd = env["PWD"] = self._cwd(order, env)
        command, stdin = order["command"], os.devnull
        if order["call"]:
            command = [sys.executable, str(CODE / "call" / "call.py")]
            stdin = str(self._folder / UPLOADS / order["call"])
        files: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, 0, stdin, os.O_RDONLY, 0)]
        files += [(os.POSIX_SPAWN_DUP2, pipe, descriptor) for descriptor, pipe in outputs.items()]
        name, what, program = command[0], f"cannot enter {cwd!r} on node {self._node}", None
        try:
            os.chdir(cwd)
            what = f"cannot run {name!r} on node {self._node}"
            if not (program := name if "/" in name else _which(name, env.get("PATH", os.defpath))):
                raise OSError(errno.ENOENT, "command not found")
            return os.posix_spawn(
                program,
                command,
                env,
                file_actions=files,
                setsid=True,
                setsigmask=(),  # Ray's workers block and ignore signals that a task must get
                setsigdef=_SIGNALS,
            )
        except OSError as error:
            number, cause = error.errno, error.strerror
            if number == errno.ENOEXEC:
                cause = "a script needs a first line such as #!/bin/sh"
            elif number == errno.ENOENT and what.startswith("cannot enter"):
                number = errno.ENOTDIR  # 127 is for a command that does not exist
            elif number == errno.ENOENT and program and os.path.exists(program):
                cause = "the interpreter in its first line is missing, or that line ends in CRLF"
            raise OSError(number, f"{what}: {cause}") from None
        except ValueError as error:
            raise OSError(errno.EINVAL, f"{what}: {error}") from None
        finally:
            os.chdir("/")

    def _environment(self, order: Json) -> dict[str, str]:
        grant = order.get("grant")
        env: dict[str, str] = self._inherited | (self._ray_settings if grant else {}) | order["env"]
        visible = self._inherited.get("CUDA_VISIBLE_DEVICES", "").split(",")
        named = (
            visible[d] if visible[0] and d < len(visible) else str(d) for d in order["devices"]
        )
        env["CUDA_VISIBLE_DEVICES"] = ",".join(named)
        if grant:
            # So that the program's workers can be given whatever differs from a node's own.
            usual = self._inherited | self._ray_settings
            grant["usual"] = {name: zlib.crc32(os.fsencode(value)) for name, value in usual.items()}
            env[GRANT], env["RAY_ADDRESS"] = json.dumps(grant), grant["address"]
            env["RAY_RUNTIME_ENV_HOOK"] = TRIPWIRE
            env["PYTHONPATH"] = ":".join(filter(None, [str(CODE), env.get("PYTHONPATH")]))
        return env

    def _cwd(self, order: Json, env: dict[str, str]) -> str:
        if order["working_dir"]:
            return str(self._folder / WORK / job_of(order["key"]))
        usual = (order["fallback_cwd"], env.get("HOME", ""), "/")
        return order["cwd"] or next(p for p in usual if os.path.isdir(p) and os.access(p, os.X_OK))


def _which(name: str, path: str) -> str | None:
    """As shutil's, in a third of the time."""
    candidates = (f"{folder or '.'}/{name}" for folder in path.split(":"))
    return next((c for c in candidates if os.access(c, os.X_OK) and not os.path.isdir(c)), None)


def _without_ray(env: dict[str, str]) -> dict[str, str]:
    """The node's environment as it was before Ray, and with none of our credentials."""
    env = {k: v for k, v in env.items() if not k.startswith(("RAY_", "RAYKORN_TOKEN", "SPT_NOENV"))}
    for name, rays in (("LD_PRELOAD", "/ray/core/"), ("PYTHONBREAKPOINT", "ray.util.")):
        if own := [part for part in env.pop(name, "").split(":") if part and rays not in part]:
            env[name] = ":".join(own)
    env.setdefault("PYTHONUNBUFFERED", "1")  # so that logs are live, and whole after a kill
    return env
