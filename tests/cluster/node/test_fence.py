"""The runner's fence, with a heartbeat whose answers the test dictates."""

import signal

import pytest

from raykorn.cluster.backends.ray.fencing import _end_local_node
from raykorn.cluster.launch import processes
from raykorn.cluster.node.runner.membership import Answer, Membership
from raykorn.protocol.backend import Fence
from tests.cluster.node.local_node import KEY, edit_code, local_node
from tests.support import alive, eventually, read

DICTATED = b"""
import pathlib
def connect_to_gcs(address): ...
def ask_about_node(gcs, node_id, key, timeout):
    return pathlib.Path(%r).read_text() == "alive", ""
"""
TWO_GROUPS = "setsid sh -c 'echo $$ >other; exec sleep 600' & echo $$ >first; exec sleep 600"


@pytest.fixture
def node(tmp_path, monkeypatch):
    with local_node(tmp_path, monkeypatch) as node:
        node.answer = tmp_path / "answer"
        edit_code(monkeypatch, "node/private.py", None, DICTATED % str(node.answer))
        yield node


def say(node, answer):
    (node.cwd / "draft").write_text(answer)
    (node.cwd / "draft").replace(node.answer)


def start_two_groups(node, fence_after):
    say(node, "alive")
    node.start(TWO_GROUPS, fence_after=fence_after)
    return node.wait_for_words("first") + node.wait_for_words("other")


def test_a_start_waits_for_word_and_a_node_that_is_declared_dead_kills_at_once(node):
    node.start(TWO_GROUPS, fence_after=3600)
    assert node.ask()["running"] == []
    say(node, "alive")
    pids = node.wait_for_words("first") + node.wait_for_words("other")
    say(node, "dead")
    assert node.wait_for_exit()["lost"]
    eventually(lambda: not any(map(alive, pids)))


def test_with_no_word_the_tasks_are_killed_and_with_word_again_others_start(node):
    pids = start_two_groups(node, fence_after=3)
    node.start("echo >successor", key="job-1.1.1", slot=KEY, fence_after=3)
    node.answer.unlink()
    exited = node.wait_for_exit()
    assert (exited["lost"], exited["error"]) == (True, "node n had no word of its cluster for 3s")
    eventually(lambda: not any(map(alive, pids)))
    node.start("true", key="job-2.0.1", fence_after=1)
    assert "started" not in node.wait_for_exit("job-2.0.1")
    say(node, "alive")
    node.start("true", key="job-3.0.1", fence_after=30)
    assert (node.wait_for_exit("job-3.0.1")["code"], read(node.cwd / "successor")) == (0, "")


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def test_the_kernel_kills_the_tasks_of_a_runner_that_cannot(node, fault):
    pids = start_two_groups(node, fence_after=3)
    node.wait_for_measured(lambda event: True)  # by now it has seen the other group
    runner = node.runner()
    processes.send([p for p, role in processes.owned(node.state) if "task" not in role], fault)
    eventually(lambda: not any(map(alive, [*pids, runner.pid])))
    processes.kill_all(node.state)


def test_a_group_that_is_newer_than_the_freezing_of_the_runner_is_killed_too(node):
    say(node, "alive")
    later = "echo $$ >first; until [ -e go ]; do sleep 0.1; done"
    node.start(f"{later}; setsid sh -c 'echo $$ >other; exec sleep 600'", fence_after=5)
    node.wait_for_words("first")
    node.runner().suspend()
    (node.cwd / "go").touch()
    (other,) = node.wait_for_words("other")
    eventually(lambda: not alive(other))


def test_a_lost_node_of_this_machine_is_killed_and_not_waited_for(node):
    def end(generation):
        return _end_local_node(node.folder, node.state.owner, Fence("n", generation, 60))

    node.start(TWO_GROUPS)
    pids, runner = node.wait_for_words("first") + node.wait_for_words("other"), node.runner()
    runner.suspend()
    assert (end("of another state folder"), all(map(alive, pids))) == (False, True)
    assert end("")  # the stand-in for the raylet has no id
    eventually(lambda: not any(map(alive, [*pids, runner.pid])))


def test_a_heartbeat_that_is_stuck_is_replaced(node, monkeypatch):
    edit_code(monkeypatch, "runner/fence.py", b"LOAD_TIMEOUT = 10.0", b"LOAD_TIMEOUT = 0")
    start_two_groups(node, fence_after=4)
    ((stuck, _),) = processes.owned(node.state, processes.HEARTBEAT)
    stuck.suspend()
    eventually(lambda: not alive(stuck.pid) and processes.owned(node.state, processes.HEARTBEAT))


def test_an_answer_counts_from_its_question_and_a_lease_from_its_last_change_but_one():
    membership = Membership()

    def confirmed_after(*answer):
        membership.add(Answer(*answer))
        return membership.confirmed_at

    assert confirmed_after(1, True, "left by a dead leader") < 0
    assert confirmed_after(2, True, "") == 2
    assert confirmed_after(3, True, "a") == 2
    assert confirmed_after(4, True, "a") == 2
    assert confirmed_after(5, True, "b") == 2
    assert confirmed_after(40, True, "b") == 2
    assert confirmed_after(41, True, "held up on its way") == 4
    assert confirmed_after(42, False, "c") < 0
