"""`isolation.cgroups` on a real runner. What needs no controller is tested on this machine."""

import json
import os
from pathlib import Path

import pytest

from raykorn.cluster.launch import processes
from raykorn.cluster.node.runner.procfs import cgroup_of
from tests.cluster.node import guest
from tests.cluster.node.local_node import KEY, edit_code, local_node
from tests.support import alive, eventually, need_root, read

CGROUPS = {"cgroups": True, "run_as_submitter": False}
# It leaves its session, its parent and its environment behind.
ESCAPE = "(env -i setsid sh -c 'echo $$ >escaped; trap \"\" TERM; {}' &)"


@pytest.fixture
def node(tmp_path, monkeypatch):
    need_root()
    with local_node(tmp_path, monkeypatch) as node:
        yield node


def own_cgroup(node):
    return Path(read(node.folder / "cgroup"))


def test_every_process_is_in_the_attempts_cgroup_is_counted_there_and_dies_with_it(node):
    node.start("sleep 600", key="job-2.0.1", isolation=CGROUPS)  # an unknown orphan could be its
    busy = "i=0; while [ $i -lt 200000 ]; do i=$((i+1)); done; times >times; exec sleep 600"
    node.start(f"{ESCAPE.format(busy)}; sleep 600", isolation=CGROUPS, grace=0)
    (escaped,) = node.wait_for_words("escaped")
    assert Path(cgroup_of(int(escaped))).parent.parent == Path(cgroup_of(os.getpid()))
    assert escaped in read(own_cgroup(node) / KEY / "cgroup.procs").split()
    seconds = float(node.wait_for_words("times")[0].removeprefix("0m").removesuffix("s"))
    node.send("Stop")
    assert node.wait_for_exit()["used"]["cpu_seconds"] >= seconds > 0
    eventually(lambda: not alive(escaped) and not (own_cgroup(node) / KEY).exists())


def test_cpu_time_that_no_sample_and_no_parent_saw_is_counted(node):
    """A parent that ignores SIGCHLD gets no account of its children."""
    program = (
        "import os, signal, time; signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
        "for _ in range(30):\n"
        "    done, end = os.pipe()\n"
        "    if not os.fork():\n"
        "        while time.process_time() < 0.02: pass\n"
        "        os._exit(0)\n"
        "    os.close(end); os.read(done, 1)"
    )
    node.start(f"python3 -c '{program}'", isolation=CGROUPS)
    assert node.wait_for_exit()["used"]["cpu_seconds"] >= 0.6


@pytest.mark.parametrize("successor", ["runner", "down"])
def test_the_cgroups_of_a_killed_runner_are_emptied_and_removed(node, successor):
    node.start(f"{ESCAPE.format('exec sleep 600')}; sleep 600", isolation=CGROUPS, grace=0)
    (escaped,), path, runner = node.wait_for_words("escaped"), own_cgroup(node), node.runner()
    runner.kill()
    eventually(lambda: not alive(runner.pid))
    if successor == "runner":
        eventually(node.ask)  # the old one's socket may take a moment to close
    else:
        processes.sweep(node.state)
    assert (path.exists(), alive(escaped)) == (False, False)


def test_the_runner_changes_no_other_cgroup_and_leaves_none(node):
    def settings():
        return [read(path.parent / name) for name in ("cgroup.subtree_control", "cgroup.type")]

    node.exchange(json.dumps({"isolation": CGROUPS}))
    path = own_cgroup(node)
    before = settings()
    node.start("no-such-program", command=["no-such-program"], isolation=CGROUPS)
    assert node.wait_for_exit()["code"] == 127
    eventually(lambda: not (path / KEY).exists())
    node.raylet.kill()
    eventually(lambda: not path.exists())
    assert settings() == before


def test_a_node_that_cannot_make_cgroups_says_so_and_still_runs_the_task(node, monkeypatch):
    edit_code(monkeypatch, "cgroups.py", b'"cgroup2 "', b'"absent "')
    status = json.loads(node.exchange(json.dumps({"isolation": CGROUPS})))
    assert status["shortfalls"] == ["tasks get no cgroups: cgroup v2 is not mounted"]
    node.start("true", isolation=CGROUPS)
    exited = node.wait_for_exit()
    assert (exited["code"], exited["warnings"]) == (
        0,
        ["node n cannot give it a cgroup: cgroup v2 is not mounted"],
    )


@pytest.mark.long
def test_the_kernel_enforces_the_limits_in_a_guest_that_has_the_controllers(tmp_path):
    found = guest.run(tmp_path)
    assert found["shortfalls"] == []
    assert found["cpu.max"] == "25000 100000"
    assert found["throttled"] > 0
    assert found["cpu_share"] < 0.3
    assert (found["greedy"]["excess_memory"], found["greedy"]["signal"]) == (64 * 2**20, 9)
    assert (found["modest"]["code"], "excess_memory" in found["modest"]) == (0, False)
    assert 32 * 2**20 < found["modest"]["used"]["peak_memory"] < 64 * 2**20
    assert found["left"] == []
    assert [text.partition(":")[0] for text in found["shortfalls_in_a_service"]] == [
        "CPU limits are not enforced",
        "memory limits are only checked five times a second",
    ]
