"""A cluster that has lost its supervisor or Ray's head still stops cleanly."""

import os
import signal

import pytest

from raykorn.cluster.launch import processes
from tests.cluster.live import UP
from tests.support import alive, eventually

pytestmark = pytest.mark.ray


def test_down_ends_the_tasks_of_a_supervisor_that_was_killed(restartable):
    cluster = restartable
    cluster.submit("trap 'echo term >>a; exit' TERM; echo up >>a; setsid sleep 600 & sleep 600")
    eventually(lambda: cluster.words("a"))
    status = cluster.get("/status")
    os.kill(status["supervisor_pid"], signal.SIGKILL)
    eventually(lambda: not alive(status["supervisor_pid"]) and not alive(status["api_pid"]))
    cluster.run("down")
    assert cluster.words("a") == ["up", "term"]
    cluster.assert_nothing_is_left()


def test_a_dead_head_ends_the_scheduler_and_its_tasks(cluster):
    up = cluster.spawn(*UP, "--foreground")
    assert up.stdout.readline().startswith("Raykorn is up")
    cluster.hold("a")
    processes.named(cluster.state, "ray/head", "gcs_server").kill()
    assert "Ray's head has died" in up.communicate()[1]
    cluster.assert_nothing_is_left()
