"""What counts as a hang, and what does not."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from raykorn.actors.runtime import heartbeat
from raykorn.actors.runtime.actor import Actor, Setup
from raykorn.cluster.launch import watchdog
from raykorn.cluster.launch.watchdog import ProcessShare, Stalled, Watchdog, machine_share
from raykorn.protocol.actor_calls import Call
from tests.support import eventually

SPIN = "while True: pass"
DEADLOCK = "import threading; lock = threading.Lock(); lock.acquire(); lock.acquire()"


def ticks_until_stalled(dog, most=1000):
    for ticks in range(1, most):
        try:
            dog.tick()
        except Stalled:
            return ticks
    return None


@contextmanager
def running(program):
    command = [sys.executable, "-S", "-c", f"print(flush=True)\n{program}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            yield psutil.Process(child.pid)
        finally:
            child.kill()


@pytest.mark.parametrize(("share", "ticks"), [(1, 20), (0.25, 80), (0, 200)])
def test_a_stall_takes_longer_on_a_loaded_machine_but_not_for_ever(share, ticks):
    assert ticks_until_stalled(Watchdog(20, lambda: share)) == pytest.approx(ticks, abs=share == 0)


def test_any_progress_starts_the_count_again():
    progress = iter([0] * 19 + [1] * 19 + [2] * 100)
    assert ticks_until_stalled(Watchdog(20, lambda: 1, lambda: next(progress))) == 38 + 20


def test_a_watcher_that_is_late_blames_nobody(monkeypatch):
    monkeypatch.setattr(watchdog, "TICK", 0.01)

    async def scenario():
        answer, checked = asyncio.Future(), asyncio.Event()
        dog = Watchdog(0.05, lambda: checked.set() or 1)
        waiting = asyncio.create_task(dog.wait(answer))
        await asyncio.sleep(0)
        time.sleep(0.1)  # the watcher's own loop is blocked for longer than the timeout
        await checked.wait()
        answer.set_result("healthy")
        assert await waiting == "healthy"
        with pytest.raises(Stalled):
            await dog.wait(never := asyncio.Future())
        assert never.cancelled()

    asyncio.run(scenario())


def test_all_the_time_of_a_stopped_or_deadlocked_process_counts():
    with running(DEADLOCK) as deadlocked, running(SPIN) as stopped:
        stopped.suspend()
        eventually(lambda: (deadlocked.status(), stopped.status()) == ("sleeping", "stopped"))
        assert [ProcessShare(process)() for process in (deadlocked, stopped)] == [1, 1]


def test_a_process_that_waits_for_a_cpu_is_charged_only_what_it_ran():
    one_cpu = [min(os.sched_getaffinity(0))]
    with ExitStack() as stack:
        rivals = [stack.enter_context(running(SPIN)) for _ in range(3)]
        for process in rivals:
            process.cpu_affinity(one_cpu)
        share, before = ProcessShare(rivals[0]), rivals[0].cpu_times().user
        eventually(lambda: rivals[0].cpu_times().user > before + 0.1)
        assert 0 < share() < 0.6
        assert machine_share() <= len(os.sched_getaffinity(0)) / 3


def test_an_actor_shows_progress_from_within_a_long_queue_of_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "INTERVAL", 0)
    file, beats = tmp_path / ".busy.heartbeat", []

    class Busy(Actor):
        name = "busy"

        async def work(self):
            beats.append(heartbeat.Heartbeat(tmp_path, "busy").last())
            os.utime(file, (0, 0))  # so that the next beat shows, however soon it comes

    async def scenario():
        actor = Busy(Setup("test", 1, tmp_path, tmp_path, tmp_path, None))
        await asyncio.gather(*(actor.serve(Call("work", (), {})) for _ in range(5)))

    asyncio.run(scenario())
    assert list(map(bool, beats)) == [True] * 5
