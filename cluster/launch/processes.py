"""Finds a cluster's processes by the mark in their environment, never by a recorded pid alone."""

import os
import shutil
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from raykorn.cluster.node.runner.folder import CODE, UPLOADS, WORK, recorded
from raykorn.cluster.node.runner.procfs import OWNER, environment, kill_recorded
from raykorn.cluster.statedir import StateDir

SUPERVISOR, ACTOR, JAEGER = "supervisor", "actor", "jaeger"
RAY, RUNNER, TASK = "ray/", "runner/", "task/"
TEMP = Path("/tmp")  # not $TMPDIR: Ray's socket paths must be short


class Owned(NamedTuple):
    process: psutil.Process  # its signals check that the pid has not been reused
    role: str


def mark(state: StateDir, role: str) -> dict[str, str]:
    # Without the second, a process that sets its title overwrites its environment.
    return {OWNER: f"{state.owner}/{role}", "SPT_NOENV": "1"}


def owned(state: StateDir, role: str = "") -> list[Owned]:
    """The live processes whose role begins as given, apart from the caller."""
    found = []
    for pid in psutil.pids():
        if pid != os.getpid() and environment(pid).get(OWNER, "").startswith(
            f"{state.owner}/{role}"
        ):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                owner, _, its_role = process.environ().get(OWNER, "").partition("/")
                if owner == state.owner:
                    found.append(Owned(process, its_role))
    return found


def named(state: StateDir, role: str, name: str) -> psutil.Process | None:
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
    deadline = time.monotonic() + timeout
    while processes := [process for process in processes if is_alive(process)]:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def kill_all(state: StateDir, role: str = "", spare: str | None = None) -> list[Owned]:
    """Returns what would not die."""
    deadline = time.monotonic() + 10
    while (
        left := [p for p in owned(state, role) if p.role != spare]
    ) and time.monotonic() < deadline:
        send(processes := [process for process, _ in left], signal.SIGKILL)
        wait_gone(processes, 2)
    return left


def temp_prefix(state: StateDir) -> str:
    return f"raykorn-{state.owner}-"


def sweep(
    state: StateDir, progress: Callable[[str], None] = lambda text: None, spare: str | None = None
) -> list[Owned]:
    """End all that the cluster runs, tasks with their grace. Returns what would not die."""
    folders = list(state.nodes.glob("*/*"))
    attempts = [notes for folder in folders for _, notes in recorded(folder) if "end" not in notes]
    # A task whose runner was killed has nobody else to give it its SIGTERM.
    runners = owned(state, RUNNER)
    tended = tuple(f"{TASK}{role.removeprefix(RUNNER)}/" for _, role in runners)
    orphans = [task for task in owned(state, TASK) if not task.role.startswith(tended)]
    if polite := [process for process, _ in runners + orphans]:
        grace = max((notes.get("grace", 0) for notes in attempts), default=0)
        if attempts:
            progress("Stopping the tasks")
        send(polite, signal.SIGTERM)
        send(polite, signal.SIGCONT)
        wait_gone(polite, grace + 2)
    for notes in attempts:
        kill_recorded(notes)
    left = kill_all(state, spare=spare)
    copies = [folder / kind for folder in folders for kind in (CODE, UPLOADS, WORK)]
    for temp in [*TEMP.glob(f"{temp_prefix(state)}*"), *copies]:
        shutil.rmtree(temp, ignore_errors=True)
    sockets = [path for folder in folders for path in folder.glob("runner.[sl]ock")]
    for path in (state.api_url, state.api_cert, state.busy, state.ray, state.ray_token, *sockets):
        path.unlink(missing_ok=True)
    return left
