"""The real runner, with real processes."""

import asyncio
import os
import signal
import sys
import time
from functools import partial

import pytest

from raykorn.cluster.backends.ray.runner_codec import encode_command, encode_start
from raykorn.cluster.launch import processes
from raykorn.cluster.node import agent
from raykorn.cluster.node.runner.folder import FAILPOINT, PROTOCOL
from raykorn.cluster.node.runner.logs import Log
from raykorn.protocol.backend import SetTimeLimit
from tests.cluster.node.local_node import KEY, local_node
from tests.support import alive, eventually, read


@pytest.fixture
def node(tmp_path, monkeypatch):
    with local_node(tmp_path, monkeypatch) as node:
        yield node


def kill_runner(node):
    runner = node.runner()
    runner.send_signal(signal.SIGKILL)
    eventually(lambda: not alive(runner.pid))


def test_an_attempt_starts_at_most_once_even_after_it_is_forgotten(node):
    for _ in range(2):
        node.start("echo ran >>runs; exit 3")
    assert node.wait_for_exit()["code"] == 3
    node.send("Forget")
    node.start("echo ran >>runs")
    assert (node.wait_for_exit()["lost"], node.wait_for_words("runs")) == (True, ["ran"])


def test_a_stop_that_comes_first_prevents_the_start(node):
    node.send("Stop")
    node.start("touch ran")
    assert (node.wait_for_exit()["lost"], node.ask()["running"]) == (True, [])


def test_a_replaced_shim_is_ignored(node):
    node.start("sleep 600", epoch=2)
    node.send("Stop", epoch=1)
    node.start("true", key="job-2.0.1", epoch=2)
    node.wait_for_exit("job-2.0.1")
    assert node.ask()["running"] == ["job-1.0.1"]


def test_a_device_is_named_as_the_node_names_it(node):
    node.start("echo $CUDA_VISIBLE_DEVICES >gpus", devices=[1])
    assert node.wait_for_words("gpus") == ["7"]


def test_a_shells_child_keeps_its_grace_after_the_shell_has_gone(node):
    child = 'trap "sleep 0.3; echo saved >checkpoint; exit" TERM; echo 1 >ready'
    node.start(f"sh -c '{child}; while :; do sleep 0.05; done'; true")
    node.wait_for_words("ready")
    node.send("Stop")
    assert node.wait_for_exit()["stopped"]
    assert read(node.cwd / "checkpoint") == "saved\n"


def test_no_process_outlives_its_task_even_one_that_left_its_group(node):
    node.start("sleep 600", key="job-2.0.1")
    node.start(
        """
        sleep 600 & echo $! >pids
        setsid sh -c 'echo $$ >>pids; touch escaped; exec sleep 600' &
        until [ -e escaped ]; do sleep 0.01; done
    """,
        grace=0.2,
    )
    assert node.wait_for_exit()["code"] == 0
    eventually(lambda: not any(map(alive, node.wait_for_words("pids"))))
    assert node.ask()["running"] == ["job-2.0.1"]


def test_a_task_does_not_outlive_its_node(node):
    node.start("echo $$ >pid; sleep 600")
    (pid,) = node.wait_for_words("pid")
    node.raylet.kill()
    eventually(lambda: not alive(pid))


def test_a_killed_runners_task_is_ended_and_reported_lost(node):
    node.start("echo $$ >pid; exec env -i sleep 600")
    (pid,) = node.wait_for_words("pid")
    kill_runner(node)
    assert node.wait_for_exit()["lost"]
    eventually(lambda: not alive(pid))


def test_a_runner_killed_between_start_record_and_fork_never_starts_that_attempt(node):
    node.ask()
    runner = node.runner()
    (node.folder / FAILPOINT).write_text("runner")
    node.start("touch ran")
    eventually(lambda: not alive(runner.pid))
    node.start("touch ran")
    assert (node.wait_for_exit()["lost"], (node.cwd / "ran").exists()) == (True, False)


def test_a_time_limit_holds_with_no_scheduler_there(node):
    node.start("sleep 600", time_limit=0.1)
    exited = node.wait_for_exit()
    assert (exited["timed_out"], exited["signal"]) == (True, signal.SIGTERM)


def new_limit(seconds, key=KEY):
    return encode_command(SetTimeLimit(key, "n", seconds))


def test_a_time_limit_can_be_extended_and_then_cut_to_less_than_has_passed(node):
    start = encode_start(node.make_start("sleep 600")) | {"time_limit": 0.01}
    node.command(start, new_limit(600))
    # The check that ends this second task has looked at the first one too.
    node.start("sleep 600", key="job-2.0.1", time_limit=0.01)
    assert node.wait_for_exit("job-2.0.1")["timed_out"]
    assert node.ask()["running"] == [KEY]
    node.command(new_limit(0.01))
    assert node.wait_for_exit()["timed_out"]


def test_a_new_time_limit_does_nothing_to_an_attempt_that_is_unknown_queued_or_ending(node):
    queued, unknown = "job-1.1.1", "job-2.0.1"
    node.start("trap '' TERM; echo 1 >ready; until [ -e over ]; do sleep 0.01; done")
    node.start("sleep 600", key=queued, slot=KEY)
    node.wait_for_words("ready")
    node.send("Stop")
    node.command(*(new_limit(0.01, key) for key in (KEY, queued, unknown)))
    node.start("sleep 600", key=unknown)
    (node.cwd / "over").touch()
    assert "timed_out" not in node.wait_for_exit()
    node.start("sleep 600", key="job-3.0.1", time_limit=0.01)
    node.wait_for_exit("job-3.0.1")
    assert sorted(node.ask()["running"]) == [queued, unknown]


def test_a_runner_that_hangs_is_replaced(node, monkeypatch):
    node.start("sleep 600")
    hung = node.runner()
    hung.suspend()
    with monkeypatch.context() as patch:
        patch.setattr(agent, "RUNNER_TIMEOUT", 0.2)
        assert node.ask() == {}
    eventually(lambda: not alive(hung.pid))
    assert node.wait_for_exit()["lost"]


def test_a_folder_that_is_missing_is_named(node):
    node.start("true", cwd="/no/such/folder")
    assert "cannot enter '/no/such/folder' on node n" in node.wait_for_exit()["error"]


def test_a_working_directory_that_no_job_has_used_for_an_hour_is_removed(node):
    for job, age in (("job-8", 7200), ("job-9", 0)):
        copy = node.folder / "work" / job
        copy.mkdir(parents=True)
        os.utime(copy, (0, time.time() - age))
    node.ask()
    eventually(lambda: os.listdir(node.folder / "work") == ["job-9"])


def test_an_exit_is_reported_only_with_the_last_of_the_output(node):
    node.log_size = 2**25
    node.start("head -c 10000000 /dev/zero; touch over")
    eventually((node.cwd / "over").exists)
    node.wait_for_exit()
    assert node.copied_stdout().end() == 10_000_000
    node.send("Forget")
    assert [path for path in (node.folder / "logs").rglob("*") if path.is_file()] == []


def test_a_flood_of_output_keeps_its_beginning_and_its_end_within_the_cap(node):
    node.start("echo first; head -c 50000000 /dev/zero; echo last; touch over")
    eventually((node.cwd / "over").exists)
    files = [path for path in (node.folder / "logs").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) <= node.log_size
    node.wait_for_exit()
    log = node.copied_stdout()
    assert (log.read(0, 6)[1], log.read(log.end() - 5, 9)[1]) == (b"first\n", b"last\n")


def test_output_that_a_killed_runner_had_not_sent_is_not_lost(node):
    node.start("echo words; sleep 600")
    eventually(lambda: Log(node.folder / "logs", "job-1.0.1", "stdout").end())
    kill_runner(node)
    assert (node.wait_for_exit()["lost"], node.copied_stdout().read(0, 99)) == (
        True,
        (0, b"words\n"),
    )


def test_an_exit_that_waits_for_its_output_holds_up_only_its_own_slot(node):
    node.start("echo words")
    node.start("touch ran", key="job-1.1.1", slot="job-1.0.1")
    eventually((node.cwd / "ran").exists)
    node.start("true", key="job-2.0.1")

    def seen():
        return [(event["type"], event["key"]) for event in node.report()["events"]]

    eventually(lambda: seen() == [("Started", "job-1.0.1"), ("Exited", "job-2.0.1")])
    node.wait_for_exit("job-1.1.1")
    assert seen()[1:] == [("Exited", "job-1.0.1"), ("Exited", "job-1.1.1")]


def test_a_node_that_shares_the_schedulers_disk_writes_its_logs_in_place(node):
    node.log_folder = str(node.state.output)
    node.start("echo words")
    eventually(lambda: node.report()["events"][0]["type"] == "Exited")
    node.send("Forget")
    assert node.copied_stdout().read(0, 99) == (0, b"words\n")
    assert not (node.folder / "logs").exists()


HOG = f"{sys.executable} -c 'import time; x = b\"x\" * 60_000_000; time.sleep(600)'"


@pytest.mark.parametrize("script", [f"{HOG} & {HOG}", f"(setsid {HOG} &); {HOG}"])
def test_a_task_is_killed_when_all_its_processes_together_exceed_its_memory(node, script):
    node.start(script, memory_limit=100_000_000)
    assert node.wait_for_exit()["excess_memory"] > 100_000_000


def test_memory_that_forks_share_counts_once(node):
    (node.cwd / "forks.py").write_text("""
import os, time
x = b"x" * 60_000_000
for _ in range(3):
    if not os.fork():
        time.sleep(600)
open("forked", "w").close()
while not os.path.exists("checked"):
    time.sleep(0.02)
""")
    node.start(f"{sys.executable} forks.py", memory_limit=100_000_000)
    eventually((node.cwd / "forked").exists)
    # The check that kills this second task has looked at the first one too.
    node.start("sleep 600", key="job-2.0.1", memory_limit=1)
    assert node.wait_for_exit("job-2.0.1")["excess_memory"]
    (node.cwd / "checked").touch()
    assert node.wait_for_exit()["code"] == 0


def test_a_runner_of_another_version_obeys_nothing_but_can_be_closed(node):
    node.start("sleep 600")
    runner, stop = node.runner(), [{"type": "Stop", "key": "job-1.0.1"}]
    answer = node.ask(protocol=PROTOCOL + 1, commands=stop)
    assert answer == {"protocol": PROTOCOL, "running": ["job-1.0.1"]}
    node.ask(protocol=PROTOCOL + 1, close=True)
    eventually(lambda: not alive(runner.pid))


def test_a_task_has_three_descriptors_whatever_the_agent_leaks(node, monkeypatch):
    spawn = asyncio.create_subprocess_exec
    with open(os.devnull) as leaked:
        leaky = partial(spawn, pass_fds=[leaked.fileno()])
        monkeypatch.setattr(asyncio, "create_subprocess_exec", leaky)
        node.start("ls /proc/$$/fd; true")
    node.wait_for_exit()
    assert node.copied_stdout().read(0, 99)[1].split() == [b"0", b"1", b"2"]


@pytest.mark.parametrize(
    "launch",
    ["timeout 600 sh train.sh", "setsid sh train.sh", "(setsid sh train.sh &); sleep 600",
     "setsid env -i sh train.sh", "set -m; sh train.sh"],
)  # fmt: skip
def test_a_process_outside_the_first_group_gets_sigterm_and_the_grace(node, launch):
    (node.cwd / "train.sh").write_text("""
        trap 'trap "" TERM; sleep 0.3; echo saved >checkpoint; exit' TERM
        echo 1 >ready; while :; do sleep 0.05; done
    """)
    node.start(f"{launch}; true")
    node.wait_for_words("ready")
    node.send("Stop")
    assert node.wait_for_exit()["stopped"]
    assert read(node.cwd / "checkpoint") == "saved\n"


def test_a_process_outside_the_first_group_is_killed_when_the_grace_is_over(node):
    node.start("setsid sh -c 'trap \"\" TERM; echo $$ >pid; sleep 600'; true", grace=0.1)
    (pid,) = node.wait_for_words("pid")
    node.send("Stop")
    node.wait_for_exit()
    eventually(lambda: not alive(pid))


@pytest.mark.parametrize("helper", ["sh", "setsid sh"])
def test_a_helper_may_finish_writing_after_the_first_process_has_exited(node, helper):
    until_gone = "while kill -0 $0 2>/dev/null; do sleep 0.01; done"
    late = f"touch began; {until_gone}; echo late; echo late >file"
    node.start(f"{helper} -c '{late}' $$ & until [ -e began ]; do sleep 0.01; done; exit 3")
    exited = node.wait_for_exit()
    assert (exited["code"], exited["stopped"]) == (3, False)
    assert (node.copied_stdout().read(0, 99)[1], read(node.cwd / "file")) == (b"late\n", "late\n")


def test_a_stop_while_helpers_finish_leaves_the_task_its_own_result(node):
    node.start("echo $$ >pid; sleep 600 &", grace=1)
    (pid,) = node.wait_for_words("pid")
    eventually(lambda: not alive(pid))
    node.runner().terminate()
    eventually(lambda: not processes.owned(node.state))
    assert (node.wait_for_exit()["code"], node.wait_for_exit()["stopped"]) == (0, False)
