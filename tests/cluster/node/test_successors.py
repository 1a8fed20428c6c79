"""Slots and their successors, on the real runner."""

import signal
from random import Random

import pytest

from raykorn.cluster.backends.ray.runner_codec import encode_start
from raykorn.cluster.node.runner.folder import read_records
from tests.cluster.node.local_node import local_node
from tests.support import alive, eventually, read

SLOT, SECOND, THIRD = (f"job-1.{index}.1" for index in range(3))
UNTIL_GO = "until [ -e go ]; do sleep 0.01; done"


@pytest.fixture
def node(tmp_path, monkeypatch):
    with local_node(tmp_path, monkeypatch) as node:
        yield node


def note(key):
    return f"echo {key} >>runs"


def test_a_slot_runs_its_attempts_once_each_and_in_turn_with_no_scheduler_there(node):
    node.start(f"{UNTIL_GO}; {note(SECOND)}", SECOND, slot=SLOT)  # it has overtaken the first
    for _ in range(2):
        node.start(note(SLOT), SLOT)
        node.start(note(THIRD), THIRD, slot=SLOT)
    assert node.ask()["running"] == [SECOND]
    (node.cwd / "go").touch()
    eventually(lambda: read(node.cwd / "runs").split() == [SECOND, SLOT, THIRD])


@pytest.mark.parametrize("fields", [{"command": ["no-such-command"]}, {"failure": {"code": 126}}])
def test_a_slot_goes_on_after_a_stop_and_after_a_failed_start(node, fields):
    node.start("sleep 600", SLOT)
    node.start("true", SECOND, slot=SLOT, **fields)
    node.start("exit 3", THIRD, slot=SLOT)
    node.send("Stop", SLOT)
    node.wait_for_exit(THIRD)
    assert [event["code"] for event in node.poll()] == [143, 127 - ("failure" in fields), 3]


def test_a_successor_waits_for_the_last_process_of_a_stopped_attempt(node):
    child = f'trap "sleep 0.3; {note(SLOT)}; exit" TERM; echo 1 >ready'
    node.start(f"sh -c '{child}; while :; do sleep 0.05; done'; true", SLOT)
    node.start(note(SECOND), SECOND, slot=SLOT)
    node.wait_for_words("ready")
    node.send("Stop", SLOT)
    node.wait_for_exit(SECOND)
    assert node.wait_for_words("runs") == [SLOT, SECOND]


def test_a_stop_ends_a_queued_attempt(node):
    node.start(UNTIL_GO, SLOT)
    for key in (SECOND, THIRD):
        node.start(note(key), key, slot=SLOT)
    node.send("Stop", SECOND)
    assert node.wait_for_exit(SECOND)["lost"]
    (node.cwd / "go").touch()
    assert node.wait_for_words("runs") == [THIRD]


def test_a_recalled_attempt_can_start_elsewhere_but_not_in_that_slot_even_after_a_kill(node):
    node.start("sleep 600", SLOT)
    node.start(note("queued"), SECOND, slot=SLOT)
    assert node.recall(SLOT, [SECOND, THIRD]) == [SECOND, THIRD]
    node.runner().kill()
    assert node.wait_for_exit(SLOT)["lost"]
    for key in (SECOND, THIRD):
        node.start(note("late"), key, slot=SLOT)
    node.start(note(SECOND), SECOND)
    node.wait_for_exit(SECOND)
    assert (node.wait_for_words("runs"), node.recall(SLOT, [THIRD])) == ([SECOND], [THIRD])


def test_a_recall_gives_back_nothing_that_has_started_and_leaves_the_slots_own_attempt(node):
    node.start("true", SECOND, slot=SLOT)
    node.wait_for_exit(SECOND)
    node.send("Forget", SECOND)
    node.start(UNTIL_GO, THIRD, slot=SLOT)
    node.start("exit 3", SLOT)
    assert node.recall(SLOT, [SLOT, SECOND, THIRD]) == []
    (node.cwd / "go").touch()
    assert node.wait_for_exit(SLOT)["code"] == 3


def test_a_closing_runner_starts_no_successor(node):
    node.start("sleep 600", SLOT)
    node.start("true", SECOND, slot=SLOT)
    runner = node.runner()
    runner.send_signal(signal.SIGTERM)
    eventually(lambda: not alive(runner.pid))
    assert list(dict(read_records(node.folder))) == [SLOT]
    assert node.recall(SLOT, [SECOND]) == [SECOND]


def test_no_attempt_both_runs_and_is_recalled_whenever_the_runner_is_killed(node):
    random, recalled = Random(0), set()
    for job in range(12):
        slot, *keys = (f"job-{job}.{index}.1" for index in range(20))
        starts = [encode_start(node.make_start(note(key), key, slot=slot)) for key in (slot, *keys)]
        random.shuffle(starts)
        node.command(*starts)
        if job % 3 == 0:
            node.runner().kill()
        for _ in range(random.randrange(5)):
            node.ask()  # this lets a varying number of them run
        eventually(lambda starts=starts: node.command(*starts[::2]))
        recalled |= set(node.recall(slot, keys))
        node.command(*starts)
    eventually(lambda: not node.ask()["running"])
    runs = node.wait_for_words("runs")
    assert recalled
    assert len(runs) == len(set(runs) - recalled)
    assert len(recalled | {event["key"] for event in node.poll()}) == 12 * 20
