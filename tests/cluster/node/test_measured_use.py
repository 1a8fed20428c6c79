"""The real runner measures real processes' CPU time and memory."""

import signal
import sys

import pytest

from raykorn.cluster.node.runner.events import Events
from tests.cluster.node.local_node import KEY, edit_code, local_node
from tests.support import alive, eventually

MB = 10**6
PYTHON = f"{sys.executable} -S"
# It uses 0.2 s of CPU, says so with a file, and then sleeps for as long as its argument says.
BURN = """
import sys, time
while time.process_time() < 0.2:
    pass
open("burnt", "w").close()
time.sleep(float(sys.argv[1]))
"""
UNTIL_BURNT = "until [ -e burnt ]; do sleep 0.05; done"


@pytest.fixture
def node(tmp_path, monkeypatch):
    edit_code(monkeypatch, "runner/meter.py", b"REPORT_AFTER = 2.0", b"REPORT_AFTER = 0.01")
    (tmp_path / "burn.py").write_text(BURN)
    with local_node(tmp_path, monkeypatch) as node:
        yield node


def wait_for_use(node, figure, at_least):
    return node.wait_for_measured(lambda event: (event["used"][figure] or 0) >= at_least)["used"]


@pytest.mark.parametrize(
    "script",
    [
        f"{PYTHON} burn.py 0; true",
        f"({PYTHON} burn.py 0 &); {UNTIL_BURNT}",
        f"setsid {PYTHON} burn.py 0.1 & {UNTIL_BURNT}",
    ],
    ids=["child", "orphan", "orphan in another session"],
)
def test_cpu_time_counts_each_process_once_and_only_for_its_own_task(node, script):
    node.start("sleep 600", key="job-2.0.1")
    node.start(script)
    assert 0.18 <= node.wait_for_exit()["used"]["cpu_seconds"] < 0.36
    node.send("Stop", "job-2.0.1")
    assert node.wait_for_exit("job-2.0.1")["used"]["cpu_seconds"] < 0.1


def test_cpu_time_counts_a_process_that_is_killed_at_the_end(node):
    node.start(f"{PYTHON} burn.py 600 & {UNTIL_BURNT}", grace=0)
    assert 0.18 <= node.wait_for_exit()["used"]["cpu_seconds"] < 0.36


def test_a_tiny_command_is_not_given_the_runners_size(node):
    node.start("true")
    used = node.wait_for_exit()["used"]
    assert used["cpu_seconds"] > 0
    assert (used["peak_memory"] or 0) < 3 * MB
    assert used["gpu_utilization"] is None


def test_an_attempt_that_never_ran_has_no_use(node):
    node.start("true", cwd="/no/such/folder")
    assert "used" not in node.wait_for_exit()


def test_a_peak_between_samples_is_seen(node):
    node.start(f"{PYTHON} -c 'b\"x\" * {80 * MB}'; true")
    assert 70 * MB < node.wait_for_exit()["used"]["peak_memory"] < 110 * MB


def test_memory_is_that_of_all_processes_with_shared_pages_once_and_no_mapped_files(node):
    (node.cwd / "forks.py").write_text(f"""
import mmap, os, time
shared = b"x" * {40 * MB}
with open("data", "w+b") as file:
    file.truncate({100 * MB})
    mapped = mmap.mmap(file.fileno(), 0)
is_parent = os.fork() and os.fork()
own = b"y" * {20 * MB}
if is_parent:
    mapped.find(b"z")
    open("mapped", "w").close()
time.sleep(600)
""")
    node.start(f"{PYTHON} forks.py")
    eventually((node.cwd / "mapped").exists)
    # The sample of this second task follows one of the first.
    node.start("sleep 600", key="job-2.0.1")
    node.wait_for_measured(lambda event: event["used"]["peak_memory"], "job-2.0.1")
    wait_for_use(node, "peak_memory", 100 * MB)
    node.send("Stop")
    assert 100 * MB <= node.wait_for_exit()["used"]["peak_memory"] < 130 * MB


def test_a_new_shim_gets_the_start_and_the_latest_measurement_and_later_only_the_exit(node):
    node.start(f"{PYTHON} burn.py 600")
    wait_for_use(node, "cpu_seconds", 0.18)
    assert [event["type"] for event in node.poll()] == ["Started", "Measured"]
    node.send("Stop")
    node.wait_for_exit()
    assert [event["type"] for event in node.poll()] == ["Exited"]


def test_an_attempt_that_is_lost_with_its_runner_keeps_its_last_measurement(node):
    node.start(f"{PYTHON} burn.py 600")
    wait_for_use(node, "cpu_seconds", 0.18)
    runner = node.runner()
    runner.send_signal(signal.SIGKILL)
    eventually(lambda: not alive(runner.pid))
    exited = node.wait_for_exit()
    assert (exited["lost"], exited["used"]["cpu_seconds"] >= 0.18) == (True, True)


def test_a_measurement_stays_behind_a_start_that_is_held_or_repeated():
    uncopied = {"before"}
    events = Events(uncopied.__contains__)

    def publish(kind, key, at):
        events.publish({"type": kind, "key": key, "at": at}, "slot", urgent=True)

    publish("Exited", "before", 1)
    publish("Started", KEY, 2)
    publish("Measured", KEY, 3)
    publish("Measured", KEY, 4)
    assert (events.since(0), len(events.held["slot"])) == ([], 3)
    uncopied.clear()
    events.release_held()
    assert [event["at"] for event in events.since(0)] == [1, 2, 4]
    publish("Started", KEY, 5)
    assert [event["at"] for event in events.since(0)] == [1, 5, 4]
