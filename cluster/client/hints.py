"""Warnings about a job that is valid, but probably not what its submitter meant."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from raykorn.cluster.client import sbatch
from raykorn.cluster.client.api import Api, Json, is_on
from raykorn.cluster.client.export import is_exported
from raykorn.protocol.errors import quote

SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
MAX_SCRIPT_BYTES, MAX_ARGUMENTS_BEFORE_SCRIPT = 2**16, 6
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.ASCII | re.DOTALL)
_SHELL_OPERATORS = ("|", "||", "&&", ";", ">", ">>", "<", "2>&1")


def hints(api: Api, job: Json) -> list[str]:
    """`job` has a job file's keys, with its folder not yet uploaded. It need not be valid."""
    groups = job["groups"] if isinstance(job.get("groups"), list) else []
    folder = Path(os.path.expanduser(str(job.get("working_dir") or job.get("cwd") or ".")))
    found: list[str] = []
    for part in (job, *(group for group in groups if isinstance(group, dict))):
        if isinstance(part.get("command"), list) and (command := list(map(str, part["command"]))):
            found += _about_command(command, folder)
            found += _about_script(job, command, folder)
            found += _about_virtualenv(api, job, command)
    return list(dict.fromkeys(found))


def bare_time_limit(job: Json) -> list[str]:
    """For the command line and job files. In Python, a number of seconds is what people expect."""
    if not re.fullmatch(r"[0-9]{1,9}", text := str(job.get("time_limit", "")).strip()):
        return []
    return [
        f"a time limit of {text} is {text} seconds here, and would be minutes in Slurm;"
        f" write {text}s or {text}m"
    ]


def _about_command(command: list[str], folder: Path) -> Iterator[str]:
    program = command[0]
    exists = os.path.lexists(folder / program)
    has_spaces = len(program.split()) > 1
    if _ASSIGNMENT.fullmatch(program) and not exists and not (has_spaces and len(command) == 1):
        name = program.partition("=")[0]
        yield (
            f"{quote(program)} is taken as the program, since no shell is involved;"
            f" to set a variable, write --env {name}=... before the --"
        )
    elif has_spaces and not exists:
        yield (
            f"{quote(program)} is taken as one program's name, since no shell is involved;"
            " leave out the quotes, or write: -- sh -c '...'"
        )
    elif program != "find" and (
        operator := next((w for w in command if w in _SHELL_OPERATORS), "")
    ):
        yield (
            f"{quote(operator)} is passed to {quote(program)} as an argument, since no shell is"
            " involved; for a pipe or a redirection, write: -- sh -c '...'"
        )


def _about_script(job: Json, command: list[str], folder: Path) -> Iterator[str]:
    program = os.path.basename(command[0])
    if program == "torchrun" and is_on(job.get("torch")):
        yield "--torch takes the place of torchrun; write --torch -- python, or --gang -- torchrun"
    is_interpreted = program in (*SHELLS, "python", "python3")
    candidates = command[1:MAX_ARGUMENTS_BEFORE_SCRIPT] if is_interpreted else command[:1]
    name = next((word for word in candidates if os.path.isfile(folder / word)), "")
    script = _beginning_of(folder / name) if name else ""
    if (directives := sbatch.directives_in(script)) is not None:
        flags = shlex.join(sbatch.as_flags(directives))
        advice = f"the nearest options are: {flags}" if flags else "see `raykorn submit --help`"
        yield f"{quote(name)} has #SBATCH lines, which Raykorn does not read; {advice}"
    if is_on(job.get("gang")) and re.search(r"(?m)^[^#\n]*torchrun.*--standalone", script):
        yield (
            f"{quote(name)} runs torchrun --standalone, which would wait for the whole gang;"
            " drop that flag, or add --env PET_NNODES=1 --env PET_NODE_RANK=0"
        )


def _beginning_of(script: Path) -> str:
    try:
        with script.open("rb") as file:
            return file.read(MAX_SCRIPT_BYTES).decode("utf-8-sig", "replace")
    except OSError:
        return ""


def _about_virtualenv(api: Api, job: Json, command: list[str]) -> Iterator[str]:
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    sets_path = isinstance(job.get("env"), dict) and "PATH" in job["env"]
    if not active or sets_path or not _may_use(Path(active, "bin"), command):
        return
    if is_exported(api, job) or (defaults := api.defaults()) is None:
        return
    if os.path.realpath(os.path.dirname(defaults.python)) != os.path.realpath(f"{active}/bin"):
        yield (
            f"your environment {active} is active, but tasks get the node's PATH and so"
            f" {defaults.python or 'its Python'}; add --export to run in yours"
        )


def _may_use(programs: Path, command: list[str]) -> bool:
    """Whether the command names one of these programs without a path, or runs a script."""
    if os.path.basename(command[0]).startswith("python") and "/" in command[0]:
        return False
    words = re.split(r"[\s;&|()'\"`]+", " ".join(command))[:1000]
    if any(word and "/" not in word and os.path.isfile(programs / word) for word in words):
        return True
    is_own_program = "/" in command[0] and not os.path.isabs(command[0])
    return is_own_program or any(word.endswith((".sh", ".py", ".sbatch")) for word in words)
