"""Reads a script's `#SBATCH` lines, in order to suggest our options in their place."""

import os
import re
from pathlib import Path

MAX_HEADER = 2**16  # sbatch reads only the comments at the top

_SHORT = {"J": "job-name", "c": "cpus-per-task", "t": "time", "G": "gpus", "p": "partition"}
_SHORT |= {"N": "nodes", "n": "ntasks", "a": "array"}
_DIRECTIVE = re.compile(r"(?m)^#SBATCH[ \t]+(?:--([\w-]+)|-(\w))[= \t]*(\S*)")


def directives_in(script: Path) -> dict[str, str]:
    """Each option's value, by its long name. There are none if it is not a readable file."""
    try:
        if not os.path.isfile(script):  # opening a named pipe would block
            return {}
        with script.open("rb") as file:
            header = file.read(MAX_HEADER).decode("utf-8-sig", "replace")
    except OSError:
        return {}
    return {
        long or _SHORT.get(short, short): value.strip("'\"")
        for long, short, value in _DIRECTIVE.findall(header)
    }


def as_flags(directives: dict[str, str]) -> list[str]:
    """Ours for those that have a plain counterpart."""
    flags: list[str] = []
    for name, value in directives.items():
        if name == "job-name":
            flags += ["--name", value]
        elif name == "cpus-per-task":
            flags += ["--cpu", value]
        elif name == "time":
            flags += ["--time-limit", f"{value}m" if value.isdecimal() else value]
        elif name == "mem" and (size := re.fullmatch(r"([1-9][0-9]*)([KMGT]?)B?", value.upper())):
            flags += ["--memory", f"{size[1]}{size[2] or 'M'}i"]
        elif name in ("gpus", "gpus-per-node", "gpus-per-task") or value.startswith("gpu"):
            if name != "partition":
                count = value.rpartition(":")[2]
                flags += ["--gpu", count if count.isdecimal() else "1"]
        elif name == "nodes" and value.isdecimal() and value != "1":
            flags += ["--gang", "--count", value]
        elif name == "array" and (span := re.fullmatch(r"([0-9]{1,9})-([0-9]{1,9})", value)):
            flags += ["--count", str(int(span[2]) - int(span[1]) + 1)]
    return flags
