"""Finds and ends a cluster's processes.

Each carries RAYKORN_OWNER in its environment, as `<state folder's id>/<role>`. They are found by
that, and never by a recorded pid alone, which another process may have been given since.
"""

import os
import shutil
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from raykorn.cluster.node.runner.cgroups import remove_cgroups
from raykorn.cluster.node.runner.folder import CODE, UPLOADS, USERS, WORK, read_records
from raykorn.cluster.node.runner.procfs import OWNER, environment, kill_recorded, with_descendants
from raykorn.cluster.statedir import StateDir

# Roles. Those that end with a slash are prefixes, as in `ray/head` and `runner/a`.
SUPERVISOR, API, ACTOR, JAEGER = "supervisor", "api", "actor", "jaeger"
RAY, RUNNER, HEARTBEAT, TASK = "ray/", "runner/", "heartbeat/", "task/"
TEMP = Path("/tmp")  # not $TMPDIR: Ray's socket paths must be short


class Owned(NamedTuple):
    """One of a cluster's processes."""

    process: psutil.Process  # before each signal, psutil checks that the pid was not reused
    role: str  # what the process is to the cluster, from its environment


def mark(state: StateDir, role: str) -> dict[str, str]:
    """The variables that make a new process, and its children, part of the cluster."""
    # Without SPT_NOENV, a process that sets its title overwrites its environment.
    return {OWNER: f"{state.owner}/{role}", "SPT_NOENV": "1"}


def owned(state: StateDir, role: str = "") -> list[Owned]:
    """The live processes whose role has this prefix, apart from the caller."""
    found, prefix = [], f"{state.owner}/{role}"
    for pid in psutil.pids():
        if pid == os.getpid() or not environment(pid).get(OWNER, "").startswith(prefix):
            continue
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            # Read again, in case the pid was reused before psutil identified the process.
            owner, _, its_role = process.environ().get(OWNER, "").partition("/")
            if owner == state.owner:
                found.append(Owned(process, its_role))
    return found


def named(state: StateDir, role: str, name: str) -> psutil.Process | None:
    """The process with exactly this role and this program name."""
    for process, its_role in owned(state, role):
        with suppress(psutil.Error):
            if its_role == role and process.name() == name:
                return process
    return None


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def send(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def wait_gone(processes: list[psutil.Process], timeout: float) -> bool:
    """Returns whether they all exited within the timeout."""
    deadline = time.monotonic() + timeout
    while processes := [process for process in processes if is_alive(process)]:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def kill_all(state: StateDir, role: str = "", spare: str | None = None) -> list[Owned]:
    """SIGKILL the processes with this role prefix, except the role `spare`. Returns survivors.

    A supervisor that calls this keeps its own API process, which loads while it clears old remains.
    """
    deadline = time.monotonic() + 10
    while True:  # a process may fork just before it is killed
        survivors = [
            found for found in owned(state, role) if found.role != spare and not _is_own_api(found)
        ]
        if not survivors or time.monotonic() >= deadline:
            return survivors
        processes = [process for process, _ in survivors] + _started_by_ray(survivors)
        send(processes, signal.SIGKILL)
        wait_gone(processes, 2)


def _started_by_ray(found: list[Owned]) -> list[psutil.Process]:
    """Ray builds virtualenvs in processes with an empty environment, and so without our mark."""
    processes = []
    for pid in set(with_descendants([p.pid for p, role in found if role.startswith(RAY)])):
        with suppress(psutil.Error):
            if not environment(pid):
                processes.append(psutil.Process(pid))
    return processes


def _is_own_api(found: Owned) -> bool:
    with suppress(psutil.Error):
        return found.role == API and found.process.ppid() == os.getpid()
    return False


def temp_prefix(state: StateDir) -> str:
    return f"raykorn-{state.owner}-"


def sweep(
    state: StateDir, progress: Callable[[str], None] = lambda text: None, spare: str | None = None
) -> list[Owned]:
    """End all of the cluster's processes, and delete their temporary files. Returns survivors."""
    node_folders = list(state.nodes.glob("*/*"))
    _stop_tasks(state, node_folders, progress)
    survivors = kill_all(state, spare=spare)
    for folder in node_folders:
        remove_cgroups(folder)
    _delete_temporary_files(state, node_folders)
    return survivors


def _stop_tasks(state: StateDir, node_folders: list[Path], progress: Callable[[str], None]) -> None:
    """Give the tasks SIGTERM and their grace period, and then SIGKILL."""
    unfinished = [
        record
        for folder in node_folders
        for _, record in read_records(folder)
        if "end" not in record
    ]
    # A runner passes SIGTERM on to its tasks. A task whose runner was killed gets it from here.
    runners = owned(state, RUNNER)
    with_runner = tuple(f"{TASK}{role.removeprefix(RUNNER)}/" for _, role in runners)
    orphans = [task for task in owned(state, TASK) if not task.role.startswith(with_runner)]
    if to_terminate := [process for process, _ in runners + orphans]:
        grace = max((record.get("grace", 0) for record in unfinished), default=0)
        if unfinished:
            progress("Stopping the tasks")
        send(to_terminate, signal.SIGTERM)
        send(to_terminate, signal.SIGCONT)
        wait_gone(to_terminate, grace + 2)
    for record in unfinished:
        kill_recorded(record)


def _delete_temporary_files(state: StateDir, node_folders: list[Path]) -> None:
    copies = [folder / kind for folder in node_folders for kind in (CODE, UPLOADS, WORK)]
    for temp in [*TEMP.glob(f"{temp_prefix(state)}*"), *copies]:
        shutil.rmtree(temp, ignore_errors=True)
    of_runners = [path for folder in node_folders for path in folder.glob("runner.[sl]ock")]
    of_runners += [folder / USERS for folder in node_folders]
    for path in (
        state.api_url,
        state.api_cert,
        state.busy,
        state.ray,
        state.ray_token,
        *of_runners,
    ):
        path.unlink(missing_ok=True)
