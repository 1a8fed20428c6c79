"""A recorded pid is signalled only while it is still the process that was recorded."""

import signal
import subprocess

import pytest

from raykorn.cluster.node.runner import procfs


@pytest.mark.parametrize(
    ("boot", "later", "ended_by"),
    [
        (None, 0, signal.SIGKILL),  # as protocol 1 recorded it
        (None, 3, signal.SIGKILL),
        (None, -1, signal.SIGTERM),
        ("another", 0, signal.SIGTERM),
    ],
)
def test_a_process_that_has_reused_a_recorded_pid_is_spared(boot, later, ended_by):
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as process:
        this_boot, ticks = procfs.identity(process.pid).split("/")
        birth = f"{boot or this_boot}/{int(ticks) + later}"
        procfs.kill_recorded({"pid": process.pid, "birth": birth})
        process.terminate()
    assert process.returncode == -ended_by
