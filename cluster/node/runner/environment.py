"""Builds a task's environment. Each layer overrides those before it:

1. The node's, as it was before Ray changed it.
2. With `--export`, the submitter's.
3. With `run_as_submitter`, the login of the task's own user.
4. For a Ray program, the node's `RAY_*`.
5. The job's `env`, and what the shim says of the task: its index, its rank and so on.
6. Its devices and, for a Ray program, what confines it.
"""

from __future__ import annotations

import json
import os
import zlib
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, cast

from . import exported
from .accounts import PERSONAL
from .devices import Devices
from .folder import SHIPPED_CODE, UPLOADS
from .procfs import parse_environment
from .raylet import Raylet

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

GRANT_VARIABLE = "RAYKORN_RAY_GRANT"  # read by `confine`
# A Ray program's RAY_RUNTIME_ENV_HOOK. A confined `ray.init` skips the hook. An unconfined one
# tries to import it as MODULE.x, and so fails with this text in its error. `confine` knows it by
# its first word.
UNCONFINED_ERROR = (
    "Raykorn cannot confine this program: write PYTHONPATH=yours:$PYTHONPATH, and no -I or -E.x"
)

# The node's values of these would mix its Python with the submitter's.
_CHOOSING_A_PYTHON = ("VIRTUAL_ENV", "CONDA_", "PYTHONHOME", "PYTHONPATH")
# A submitter's value of one of these is used only if the node has that folder.
_FOLDERS = ("HOME", "TMPDIR", "XDG_RUNTIME_DIR")
_NOT_INHERITED = (
    "RAY_",
    "RAYKORN_TOKEN",
    "RAYKORN_GROUP",
    "RAYKORN_SESSION",
    GRANT_VARIABLE,
    "SPT_NOENV",
)


class Environments:
    def __init__(self, folder: Path, node: str, raylet: Raylet) -> None:
        self._uploads = folder / UPLOADS
        self._node = node
        self._node_env = _without_ray(raylet.env)
        self._ray_env = {k: v for k, v in raylet.env.items() if k.startswith("RAY_")}
        self.devices = Devices(raylet)

    def build(self, start: wire.Start, login: dict[str, str] | None = None) -> dict[str, str]:
        """It takes the task's accelerators. Raises OSError if its export cannot be read."""
        grant, upload = start.get("grant"), start.get("environment")
        env = dict(self._node_env)
        if login:
            env = {k: v for k, v in env.items() if not k.startswith(PERSONAL)}
        if upload:
            env = self._with_export(env, upload)
        env |= login or {}
        withheld = start.get("withheld", ())
        for name in withheld:
            env.pop(name, None)
        if grant:
            # The empty values are passed on to the workers, and replace those of their nodes.
            env |= self._ray_env | dict.fromkeys(withheld, "")
        env |= start["env"]
        own = self.devices.gpu_variables(start["devices"])
        if not grant:  # a Ray program's workers get theirs from Ray
            own |= self.devices.take_accelerators(start["key"], start.get("resources", {}))
        if not env.get("OMP_NUM_THREADS") and "RAYKORN_CPUS" in env:
            own["OMP_NUM_THREADS"] = str(max(int(float(env["RAYKORN_CPUS"])), 1))
        env |= own
        if grant:
            # The driver compares these checksums with its own environment, and passes the
            # variables that differ on to its workers.
            usual = self._node_env | self._ray_env | own
            checksums = {
                name: zlib.crc32(os.fsencode(value))
                for name, value in usual.items()
                if name not in withheld
            }
            variable = cast("wire.RayGrantVariable", {**grant, "usual": checksums})
            if start["working_dir"]:
                variable["upload"] = str(self._uploads / start["working_dir"])
                variable["ships_new_files"] = "ray_job" not in start
            env[GRANT_VARIABLE] = json.dumps(variable)
            env["RAY_ADDRESS"] = grant["address"]
            env["RAY_RUNTIME_ENV_HOOK"] = UNCONFINED_ERROR
            env["PYTHONPATH"] = ":".join(filter(None, [str(SHIPPED_CODE), env.get("PYTHONPATH")]))
        return env

    def warnings(self, start: wire.Start, env: dict[str, str]) -> list[str]:
        """A submitter's PATH that the node cannot follow would silently give another Python."""
        python = env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX")
        if start.get("environment") and python and not os.path.isdir(python):
            return [f"node {self._node} has no {python}, so the task gets another Python"]
        return []

    def _with_export(self, env: dict[str, str], digest: str) -> dict[str, str]:
        env = {k: v for k, v in env.items() if not k.startswith(_CHOOSING_A_PYTHON)}
        theirs = _read_export(self._uploads / digest)
        return env | {k: v for k, v in theirs.items() if k not in _FOLDERS or os.path.isdir(v)}


@lru_cache(maxsize=64)
def _read_export(path: Path) -> dict[str, str]:
    return exported.exportable(parse_environment(path.read_bytes()))


def _without_ray(env: dict[str, str]) -> dict[str, str]:
    """The node's environment as it was before Ray changed it, with none of our credentials."""
    env = {k: v for k, v in env.items() if not k.startswith(_NOT_INHERITED)}
    for name, added_by_ray in (("LD_PRELOAD", "/ray/core/"), ("PYTHONBREAKPOINT", "ray.util.")):
        kept = [part for part in env.pop(name, "").split(":") if part and added_by_ray not in part]
        if kept:
            env[name] = ":".join(kept)
    env.setdefault("PYTHONUNBUFFERED", "1")  # so that logs are live, and complete after a kill
    return env
