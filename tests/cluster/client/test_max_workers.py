"""The executor's `max_workers`, on real Ray."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import wait

import pytest

from raykorn.cluster import BadInput, Client, Unavailable
from raykorn.cluster.client import bounded_executor
from raykorn.cluster.client.api import Api
from tests.support import HANG_TIMEOUT, eventually

pytestmark = pytest.mark.ray


@pytest.fixture
def client(running, monkeypatch):
    monkeypatch.setenv("RAYKORN_STATE_DIR", str(running.state.path))
    monkeypatch.chdir(running.folder)
    with Client() as client:
        yield client


def number(id):
    return int(id.removeprefix("job-"))


def test_only_so_many_are_unfinished_and_each_is_as_it_was_when_submitted(client, monkeypatch):
    def report(values):
        return values, os.environ["TURN"]

    values, futures = [], []
    with client.executor(max_workers=2, export=True) as executor:
        for turn in range(5):
            values.append(turn)
            monkeypatch.setenv("TURN", str(turn))
            futures.append(executor.submit(report, values))
    assert [future.result() for future in futures] == [(values[: n + 1], str(n)) for n in range(5)]
    jobs = [client.job(future.job) for future in futures]
    for index, job in enumerate(jobs):
        assert sum(earlier.finished > job.submitted for earlier in jobs[:index]) < 2
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(print)


def test_a_call_that_waits_has_no_job_and_can_be_cancelled(client):
    executor = client.executor(max_workers=1, cpu=0.5, selector={"rack": "none"})
    first, second, third, fourth = (executor.submit(time.sleep, 600) for _ in range(4))
    eventually(lambda: first.job)
    assert (second.job, second.running(), second.cancel()) == ("", False, True)
    assert wait([second], timeout=0).done == {second}
    assert first.cancel()
    assert number(eventually(lambda: third.job)) == number(first.job) + 1
    assert client.job(first.job).finished <= client.job(third.job).submitted
    executor.shutdown(cancel_futures=True)
    assert wait([first, third, fourth], timeout=0).not_done == set()
    assert (client.wait(third.job).state, fourth.cancelled(), fourth.job) == ("cancelled", True, "")


def test_a_refusal_goes_to_its_future(client):
    with client.executor(max_workers=1, queue="root.two", cpu=3) as executor:
        futures = [executor.submit(print) for _ in range(2)]
        with pytest.raises(TypeError, match="pickle"):
            executor.submit(print, threading.Lock())
    for future in futures:
        with pytest.raises(BadInput, match="the maximum of queue"):
            future.result()
    for wrong in (0, 1.5, "4", True):
        with pytest.raises(BadInput, match="max_workers must be"):
            client.executor(max_workers=wrong)


def test_a_lost_reply_makes_no_second_job_and_leaves_none_behind(client, monkeypatch):
    made, submit, is_back = [], Api.submit, threading.Event()

    def lose_reply(*arguments, **options):
        made.append((receipt := submit(*arguments, **options))["id"])
        if not is_back.is_set():
            raise Unavailable("cannot reach the scheduler")
        return receipt

    monkeypatch.setattr(Api, "submit", lose_reply)
    with client.executor(max_workers=1, grace=0) as executor:
        cancelled, kept = executor.submit(time.sleep, 600), executor.submit(abs, -7)
        eventually(lambda: len(made) >= 2)
        assert cancelled.cancel()
        is_back.set()
    assert (kept.result(), set(made)) == (7, {cancelled.job, kept.job})
    assert client.job(cancelled.job).state == "cancelled"


def test_an_outage_that_lasts_too_long_fails_the_calls_that_wait(client, monkeypatch):
    def refuse(*_, **__):
        raise Unavailable("the shim is not running")

    monkeypatch.setattr(Api, "submit", refuse)
    monkeypatch.setattr(bounded_executor, "OUTAGE_TIMEOUT", 0)
    with client.executor(max_workers=1) as executor:
        futures = [executor.submit(print) for _ in range(3)]
    assert [str(future.exception()) for future in futures] == ["the shim is not running"] * 3


def test_a_program_does_not_exit_while_its_calls_wait(running):
    program = """import os
from raykorn.cluster import Client
executor = Client().executor(max_workers=1)
for name in "ab":
    executor.submit(os.mkdir, name)
executor.shutdown(wait=False)
"""
    options = {"env": running.env, "cwd": running.folder, "timeout": HANG_TIMEOUT}
    subprocess.run([sys.executable, "-c", program], check=True, **options)
    assert all((running.folder / name).is_dir() for name in "ab")
