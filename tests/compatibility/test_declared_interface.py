"""What a release offered still exists, as far as that shows without a cluster."""

import subprocess
import sys

import pytest

from tests.compatibility.declared import declared_interface
from tests.compatibility.interface import breaking_changes


@pytest.fixture(scope="module")
def current():
    return declared_interface()


@pytest.mark.parametrize("part", ["commands", "files", "python"])
def test_nothing_has_gone_or_become_required(recording, current, part):
    assert breaking_changes(recording.interface(part), current[part]) == []


def test_the_documented_simulator_command_runs():
    flags = ["--seeds", "1", "--first", "3", "--processes", "1"]
    command = [sys.executable, "-m", "raykorn.cluster.simulator", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout
