"""Reads a script's `#SBATCH` lines, in order to suggest our options in their place."""

import re

_SHORT = {"J": "job-name", "c": "cpus-per-task", "t": "time", "G": "gpus", "N": "nodes"}
_SHORT |= {"n": "ntasks", "a": "array"}
_LINE = re.compile(r"(?m)^#SBATCH[ \t]([^#\n]*)")
_OPTION = re.compile(r"""(?<!\S)(?:--([\w-]+)|-(\w))[= \t]*(?!-)("[^"]*"|'[^']*'|\S*)""")


def directives_in(script: str) -> dict[str, str] | None:
    """Each option's value, by its long name. None if the script has no such line."""
    if not (lines := _LINE.findall(script)):
        return None
    return {
        long or _SHORT.get(short, short): value.strip("'\"")
        for line in lines
        for long, short, value in _OPTION.findall(line)
    }


def as_flags(directives: dict[str, str]) -> list[str]:
    """Ours for those that have one plain counterpart."""
    flags: dict[str, str] = {}
    for name, value in directives.items():
        if name == "job-name":
            flags["--name"] = value
        elif name == "cpus-per-task":
            flags["--cpu"] = value
        elif name == "time":
            flags["--time-limit"] = f"{value}m" if value.isdecimal() else value
        elif name == "mem" and (size := re.fullmatch(r"([1-9][0-9]*)([KMGT]?)B?", value.upper())):
            flags["--memory"] = f"{size[1]}{size[2] or 'M'}i"
        elif name == "gres" and (
            gpu := re.search(r"(?:^|,)gpu(?::[^,]*?)??(?::(\d+))?(?:,|$)", value)
        ):
            flags["--gpu"] = gpu[1] or "1"
        elif name == "gpus-per-node" or (name == "gpus" and directives.get("nodes", "1") == "1"):
            flags["--gpu"] = value.rpartition(":")[2]
    return [*(word for pair in flags.items() for word in pair), *_count(directives)]


def _count(directives: dict[str, str]) -> list[str]:
    """An array of jobs that each have several nodes is not one job of ours."""
    nodes, array = directives.get("nodes", "1"), directives.get("array", "")
    if nodes == "1" and (span := re.fullmatch(r"([0-9]{1,9})-([0-9]{1,9})(?:%[0-9]+)?", array)):
        return ["--count", str(int(span[2]) - int(span[1]) + 1)]
    return ["--gang", "--count", nodes] if nodes.isdecimal() and nodes != "1" and not array else []
