"""`up` and `down`, from the caller's side.

`up` spawns the supervisor, which inherits the state folder's lock and reports in lines of JSON.
`down` signals the supervisor, waits for that lock, and then ends whatever is left.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from raykorn.cluster.launch import processes
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.compat import StrEnum, python_module
from raykorn.protocol.errors import BadInput, RaykornError

EXIT_TIMEOUT = 30.0  # `down` kills a supervisor that has no task left and takes longer to exit

Report = Callable[[str], None]


class Mode(StrEnum):
    """What `down` does with the running tasks."""

    STOP = "stop"
    DRAIN = "drain"
    KEEP_TASKS = "keep tasks"


STOP_SIGNALS = {
    Mode.STOP: signal.SIGTERM,
    Mode.DRAIN: signal.SIGUSR1,
    Mode.KEEP_TASKS: signal.SIGUSR2,
}
INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(RaykornError):
    """The start was interrupted by a signal or by `down`."""


def up(
    state: StateDir,
    config: Path | None,
    foreground: bool,
    progress: Report,
    warn: Report,
    ready: Callable[[dict[str, Any]], None],
    jaeger: bool = False,
    standby: bool = False,
) -> None:
    """Returns once the scheduler is ready or, in the foreground, once it has stopped.

    A standby calls `ready` once it is standing by and, in the foreground, again once it leads.
    """
    if sys.platform != "linux":
        raise RaykornError("the scheduler runs on Linux only")
    state.create()
    if (lock := state.try_lock()) is None:
        where = f" at {state.api_url.read_text()}" if state.api_url.exists() else ""
        raise BadInput(f"already running or stopping{where}, with the state folder {state.path}")
    state.api_url.unlink(missing_ok=True)  # a killed supervisor's port may be anyone's by now
    given = {"foreground": foreground, "jaeger": jaeger, "standby": standby}
    flags = [name for name, is_set in given.items() if is_set]
    interrupts: list[int] = []
    # Signals are blocked until both processes have their handlers, so that none is missed.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*INTERRUPTS, *STOP_SIGNALS.values()})
    handlers = {number: signal.getsignal(number) for number in INTERRUPTS}
    try:
        is_adopting = has_remains(state)
        with _spawn(state, config, flags, lock) as supervisor:

            def interrupt(number: int, _: object) -> None:
                interrupts.append(number)
                supervisor.terminate()

            for number in INTERRUPTS:
                if not (number == signal.SIGHUP and handlers[number] == signal.SIG_IGN):  # nohup
                    signal.signal(number, interrupt)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            was_ready, error = False, ""
            for line in supervisor.stdout or ():
                report = json.loads(line)
                error = report.get("error", error)
                if "progress" in report:
                    progress(report["progress"])
                if "warning" in report:
                    warn(report["warning"])
                if "ready" in report and not interrupts:
                    was_ready = True
                    ready(report["ready"])
                    if not foreground and not interrupts:
                        supervisor.returncode = 0  # so that Popen does not wait for its exit
                        return
        if not was_ready and not is_adopting:
            processes.sweep(state)  # a supervisor that was killed has not cleaned up
        _raise_on_failure(state, supervisor.returncode, error, was_ready, interrupts)
    finally:
        os.close(lock)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _spawn(
    state: StateDir, config: Path | None, flags: list[str], lock: int
) -> subprocess.Popen[bytes]:
    arguments = [state.path, config or "", *flags]
    # Ray's workers, which run Ray programs' code, inherit all that the supervisor has.
    env = {name: value for name, value in os.environ.items() if name != "RAYKORN_TOKEN"}
    with (state.logs / "supervisor.stderr").open("wb") as errors:
        return subprocess.Popen(
            [*python_module("raykorn.cluster.supervisor"), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=env | processes.mark(state, processes.SUPERVISOR),
            pass_fds=[lock],
            start_new_session=True,
        )


def _raise_on_failure(
    state: StateDir, status: int, error: str, was_ready: bool, interrupts: list[int]
) -> None:
    if error:
        raise (BadInput if status == BadInput.exit_status else RaykornError)(error)
    if status:
        raise RaykornError(f"the supervisor died with status {status}; see {state.logs}")
    if not was_ready:
        rest = "Ray and the tasks go on" if has_remains(state) else "nothing is left"
        stopped = Stopped(f"stopped while starting; {rest}")
        stopped.exit_status = 128 + interrupts[0] if interrupts else 1
        raise stopped


def down(state: StateDir, mode: Mode, progress: Report, warn: Report = lambda text: None) -> bool:
    """Stop whatever state the cluster is in. Returns whether anything ran."""
    found = False
    lock = None
    signalled: set[psutil.Process] = set()
    idle_since = time.monotonic()
    while state.path.is_dir() and (lock := state.try_lock()) is None:
        found = True
        supervisors = [process for process, _ in processes.owned(state, processes.SUPERVISOR)]
        processes.send(set(supervisors) - signalled, STOP_SIGNALS[mode])
        processes.send(set(supervisors) - signalled, signal.SIGCONT)
        signalled |= set(supervisors)
        tasks = _running_tasks(state)
        if tasks and mode is not Mode.KEEP_TASKS:
            idle_since = time.monotonic()
            verb = "Waiting for" if mode is Mode.DRAIN else "Stopping"
            progress(f"{verb} {tasks} running {'task' if tasks == 1 else 'tasks'}")
        else:
            progress("Stopping the scheduler")
        if mode is not Mode.DRAIN and time.monotonic() - idle_since > EXIT_TIMEOUT:
            processes.send(supervisors, signal.SIGKILL)
        if processes.wait_gone(supervisors, 0.5):
            time.sleep(0.05)
    try:
        return _clean_up(state, mode, progress, warn) or found
    finally:
        if lock is not None:
            os.close(lock)


def _running_tasks(state: StateDir) -> int:
    """Tasks on other machines are known only from the count that the supervisor keeps writing."""
    here = len({role for _, role in processes.owned(state, processes.TASK)})
    with suppress(OSError, ValueError):
        if state.busy.stat().st_mtime > time.time() - 2:
            return max(here, int(state.busy.read_text()))
    return here


def _clean_up(state: StateDir, mode: Mode, progress: Report, warn: Report) -> bool:
    """End what the supervisor left behind. Returns whether there was anything."""
    found = has_remains(state)
    processes.kill_all(state, processes.API)  # it exits with its supervisor, unless it hangs
    with suppress(NotADirectoryError):
        state.api_url.unlink(missing_ok=True)
    if mode is Mode.KEEP_TASKS:
        return found
    if state.joined.exists():
        progress("Leaving the Ray cluster")
        _leave(state, mode, warn)
    while mode is Mode.DRAIN and (tasks := processes.owned(state, processes.TASK)):
        progress("Waiting for the running tasks")
        processes.wait_gone([process for process, _ in tasks], 1)
    if survivors := processes.sweep(state, progress):
        pids = ", ".join(str(process.pid) for process, _ in survivors)
        raise RaykornError(f"these processes would not die: {pids}")
    return found


def _leave(state: StateDir, mode: Mode, warn: Report) -> None:
    """Remove our tasks and placement groups from a joined cluster, in a process of its own."""
    done = subprocess.run(
        [*python_module("raykorn.cluster.launch.leave"), state.path, mode],
        capture_output=True,
        cwd=state.logs,
        env=os.environ | processes.mark(state, processes.SUPERVISOR),
    )
    if state.joined.exists():
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        warn(
            f"{cause}. If that cluster still runs, tasks and placement groups of ours may too:"
            f" run `down` again when it answers. If it is gone for good, delete {state.joined}"
        )


def has_remains(state: StateDir) -> bool:
    """Whether anything of the cluster's runs, or may run on a joined cluster."""
    return bool(processes.owned(state)) or state.joined.exists()
