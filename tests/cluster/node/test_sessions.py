"""Sessions on the real runner: repeated requests, full buffers and leases."""

import base64
import json

import pytest

from raykorn.cluster.node.runner.folder import PROTOCOL
from raykorn.cluster.node.runner.session import MAX_BUFFERED, PIPE_BYTES
from tests.cluster.node import local_node as local
from tests.support import alive, eventually, read

EXEC = f"{local.KEY}-1"


@pytest.fixture
def node(tmp_path, monkeypatch):
    with local.local_node(tmp_path, monkeypatch) as node:
        yield node


@pytest.fixture
def short_leases(monkeypatch):
    local.edit_code(monkeypatch, "runner/session.py", b"LEASE = 60.0", b"LEASE = 0.5")


@pytest.fixture
def leader_drops_sighup(monkeypatch):
    local.edit_code(monkeypatch, "runner/terminal_leader.py", b"_: _hang_up(child)", b"_: None")


def ask(node, action, session=local.KEY, **fields):
    request = {"protocol": PROTOCOL, "key": local.KEY, "session": session, "action": action}
    return json.loads(node.exchange(json.dumps(request | fields)))["state"]


def write(node, offset, data, last=False):
    return ask(node, "write", offset=offset, data=base64.b64encode(data).decode(), last=last)


def start_exec(node, script):
    return ask(node, "exec", EXEC, exec={"command": ["sh", "-c", script], "env": {}})


def text_of(state):
    return b"".join(base64.b64decode(data) for _, data in state["output"])


def test_input_that_is_repeated_or_comes_early_is_given_once_and_in_order(node):
    node.start("cat >got", input=True)
    received = [
        write(node, *piece)["received"] for piece in [(0, b"ab"), (0, b"abc"), (9, b"x", True)]
    ]
    assert (received, write(node, 3, b"d", last=True)["input_closed"]) == ([2, 3, 3], True)
    node.wait_for_exit()
    assert read(node.cwd / "got") == "abcd"


def test_a_session_tells_whether_its_input_has_been_read(node):
    node.start("until [ -e go ]; do sleep 0.02; done; cat", input=True)
    assert not write(node, 0, b"words")["has_reader"]
    (node.cwd / "go").touch()
    assert eventually(lambda: ask(node, "await-reader")["has_reader"])


def test_a_repeated_exec_starts_one_process_and_a_repeated_read_gives_the_same(node):
    node.start("sleep 600")
    for _ in range(2):
        start_exec(node, "echo ran >>runs; echo words; exit 3")
    state = eventually(lambda: (s := ask(node, "read", EXEC, offset=0))["code"] is not None and s)
    assert (text_of(state), state["code"], read(node.cwd / "runs")) == (b"words\n", 3, "ran\n")
    assert ask(node, "read", EXEC, offset=0) == state
    assert ask(node, "read", EXEC, offset=state["offset"])["output"] == []


def test_a_process_whose_output_is_not_read_waits_and_loses_none(node):
    node.start("sleep 600")
    start_exec(node, "seq 300000; touch over")
    eventually(lambda: ask(node, "read", EXEC, offset=0)["offset"] >= MAX_BUFFERED)
    assert ask(node, "read", EXEC, offset=0)["offset"] < MAX_BUFFERED + PIPE_BYTES
    assert not (node.cwd / "over").exists()
    assert read_to_end(node, EXEC)[0].split() == [b"%d" % n for n in range(1, 300_001)]


def test_an_exec_ends_with_its_task_even_if_it_ignores_sigterm(node):
    node.start("sleep 600", grace=0.2)
    start_exec(node, "trap '' TERM; echo $$ >pid; while :; do sleep 0.05; done")
    (pid,) = node.wait_for_words("pid")
    node.send("Stop")
    node.wait_for_exit()
    eventually(lambda: not alive(pid))


def test_there_is_no_exec_beside_a_task_that_does_not_run(node):
    assert start_exec(node, "touch ran") is None


@pytest.mark.parametrize("fields", [{"input": True}, {"pty": [24, 80]}])
def test_a_task_whose_client_is_silent_is_stopped_without_seeing_its_input_end(
    short_leases, node, fields
):
    node.start("cat && touch saw-the-end", **fields)
    eventually(lambda: node.report()["events"])
    assert poll_until_exit(node)["disconnected"]
    assert "pty" in fields or not (node.cwd / "saw-the-end").exists()


def poll_until_exit(node):
    """As a shim does: with a poll always waiting, which is what lets leases run."""
    cursor = ["", 0]
    while True:
        report = node.ask(cursor=cursor)
        cursor = report["cursor"]
        if report["has_output"]:
            node.copy_output()
        for event in report["events"]:
            if event["type"] == "Exited":
                return event


def test_a_command_is_hung_up_before_its_terminal_ends(leader_drops_sighup, node):
    node.start("trap '' TERM; echo $$ >pid; cat; touch saw-the-end", pty=[24, 80], grace=3600)
    node.wait_for_words("pid")
    ask(node, "close")
    node.wait_for_exit()
    assert not (node.cwd / "saw-the-end").exists()


def test_a_lease_does_not_run_while_the_scheduler_is_down(short_leases, node):
    node.start("cat", input=True)
    node.start("sleep 1.5; touch later", key="job-2.0.1")
    eventually((node.cwd / "later").exists)
    assert local.KEY in node.ask()["running"]


def test_an_exec_whose_client_is_silent_is_killed_and_its_task_goes_on(short_leases, node):
    node.start(
        "until [ -s pid ]; do sleep 0.02; done; while kill -0 $(cat pid); do sleep 0.05; done"
    )
    start_exec(node, "(sleep 600 & echo $! >pid); sleep 600")
    exited = poll_until_exit(node)
    assert (exited["code"], exited["stopped"]) == (0, False)


def read_to_end(node, session):
    output, state = b"", {"code": None}
    while state["code"] is None:
        output += text_of(state := ask(node, "read", session, offset=len(output)))
    return output, state["code"]


@pytest.mark.parametrize("where", ["terminal", "exec", "exec's terminal"])
def test_a_helper_may_finish_writing_after_a_sessions_process_has_exited(node, where):
    command = ["bash", "-c", "exec > >(sort -r); seq 3; exit 4"]
    pty = {"pty": [24, 80]} if "terminal" in where else {}
    if where == "terminal":
        node.start("", command=command, **pty)
    else:
        node.start("sleep 600")
        ask(node, "exec", EXEC, exec={"command": command, "env": {}, **pty})
    output, code = read_to_end(node, local.KEY if where == "terminal" else EXEC)
    assert (output.split(), code) == ([b"3", b"2", b"1"], 4)


@pytest.mark.parametrize("where", ["terminal", "exec"])
def test_a_wrappers_child_has_its_grace_in_a_session(node, where):
    (node.cwd / "train.sh").write_text("""
        trap 'trap "" TERM; sleep 0.3; echo saved >checkpoint; exit' TERM
        echo 1 >ready; while :; do sleep 0.05; done
    """)
    if where == "terminal":
        node.start("sh train.sh; true", pty=[24, 80])
    else:
        node.start("sleep 600")
        start_exec(node, "sh train.sh; true")
    node.wait_for_words("ready")
    node.send("Stop")
    assert (node.wait_for_exit()["signal"], read(node.cwd / "checkpoint")) == (15, "saved\n")


def test_a_closed_exec_leaves_not_even_a_daemon(node):
    node.start("sleep 600")
    start_exec(node, "(setsid sh -c 'echo $$ >pid; sleep 600' &); sleep 600")
    (pid,) = node.wait_for_words("pid")
    ask(node, "close", EXEC)
    eventually(lambda: not alive(pid))
