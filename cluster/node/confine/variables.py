"""Gives the workers the variables that the job or the program has set, byte for byte.

On a Ray of its own, a program's workers inherit its variables. Here they travel as `env_vars`,
which Ray expands, puts on a command line and passes through bash. So each part of a value that
would not survive is replaced by a placeholder, which the worker replaces again as it starts. That
keeps Ray's rules for the program's own `env_vars`, which may override ours or refer to them.
"""

import os
import re
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

from . import private
from .grant import settings

DRIVER_ONLY = {
    *("RAYKORN_OWNER", "PWD", "OLDPWD", "SHLVL", "_", "RAY_RAYLET_PID", "RAY_JOB_ID"),
    *(private.JOB_CONFIG_VARIABLE, private.SETUP_HOOK_VARIABLE),
    # Ray sets these for some vendors, or has done, beside those of `private.device_variables`.
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
    *("ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK", "TPU_VISIBLE_DEVICES"),
}
# Bash changes these, drops them, or acts on them.
_BASH_NAMES = re.compile(
    r"BASH.*|PS[0-4]|ENV|IFS|SHELLOPTS|POSIXLY_CORRECT|OPTIND|OPTERR|OPTARG|LINENO|S?RANDOM|SECONDS"
    r"|PPID|E?UID|GROUPS|HISTCMD|EPOCH(SECONDS|REALTIME)|FUNCNAME|DIRSTACK|PIPESTATUS|COMP_.*"
)
_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_ALTERED_TEXT = re.compile("[$\udc80-\udcff]+")  # the surrogates stand for bytes that are not text
MAX_ON_COMMAND_LINE = 48_000  # characters; Linux allows 128 KiB for all of a runtime environment


class Originals(NamedTuple):
    """What a worker needs in order to restore the variables."""

    texts: dict[bytes, bytes]  # by placeholder
    withheld: dict[bytes, bytes]  # the variables that are not in `env_vars` at all


def for_workers(copied_folder: str | None) -> tuple[dict[str, str], Originals]:
    """Returns the `env_vars`. The workers run in a copy of `copied_folder`, if there is one."""
    env_vars = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}  # a task with no GPU sees none
    originals, room = Originals({}, {}), MAX_ON_COMMAND_LINE

    def placeholder(text: str, around: str = "{}") -> str:
        name = around.format(f"@raykorn{settings()['group'][:8]}x{len(originals.texts)}@")
        originals.texts[os.fsencode(name)] = os.fsencode(text)
        return name

    for name, value in sorted(_own(copied_folder).items(), key=lambda item: len(item[1])):
        if not _PLAIN_NAME.fullmatch(name) or _BASH_NAMES.fullmatch(name):
            originals.withheld[os.fsencode(name)] = os.fsencode(value)
            continue
        safe = _ALTERED_TEXT.sub(lambda match: placeholder(match[0]), value)
        if len(name) + len(ascii(safe)) > room:
            safe = placeholder(value)
        if name == "PATH":  # Ray looks for bash there
            safe += placeholder("", around=":{}:/usr/bin:/bin")
        env_vars.setdefault(name, safe)
        room -= len(name) + len(ascii(safe))
    return env_vars, originals


def restore(originals: Originals) -> None:
    """Call this in a worker."""
    if originals.texts:
        pattern = re.compile(b"|".join(map(re.escape, originals.texts)))

        def original(value: bytes) -> bytes:
            return pattern.sub(lambda match: originals.texts[match[0]], value)

        for name, value in list(os.environb.items()):
            if pattern.search(value):
                os.environb[name] = original(value)
        sys.path[:] = [
            folder
            for entry in sys.path
            for folder in os.fsdecode(original(os.fsencode(entry))).split(":")
        ]
    os.environb.update(originals.withheld)


def _own(copied_folder: str | None) -> dict[str, str]:
    node_checksums, never = settings()["usual"], DRIVER_ONLY | private.device_variables()
    own = {
        name: value
        for name, value in os.environ.items()
        if node_checksums.get(name) != zlib.crc32(os.fsencode(value)) and name not in never
    }
    shipped_code = str(Path(__file__).parents[2])
    entries = [e for e in own.pop("PYTHONPATH", "").split(":") if e not in ("", shipped_code)]
    if entries:
        own["PYTHONPATH"] = ":".join(_path_entry(entry, copied_folder) for entry in entries)
    return own


def _path_entry(entry: str, copied_folder: str | None) -> str:
    """A worker starts in its copy of the folder, or else in a folder of Ray's choice."""
    path = os.path.abspath(entry)
    if copied_folder and Path(path).is_relative_to(copied_folder):
        return os.path.relpath(path, copied_folder)
    return path
