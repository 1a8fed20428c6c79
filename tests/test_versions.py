"""`make test` again, on the oldest and on the newest Python and Ray that Raykorn supports."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support import missing

pytestmark = [pytest.mark.ray, pytest.mark.long, pytest.mark.two_clusters]

ROOT = Path(__file__).parents[1]


@pytest.mark.timeout(3600)  # it installs everything, and runs a whole suite
@pytest.mark.parametrize(("python", "ray"), [("3.10", "2.55.0"), ("3.13", "2.61.0")])
def test_the_suite_passes(tmp_path, python, ray):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}

    def call(*command, **more):
        return subprocess.run(command, env=env | more, cwd=ROOT, text=True, capture_output=True)

    venv = tmp_path / "venv"
    # PYENV_VERSION makes pyenv's shim work, if that is what PATH has.
    if call("env", f"python{python}", "-m", "venv", venv, PYENV_VERSION=python).returncode:
        missing(f"python{python}")
    steps = [
        # Many of the versions in constraints.txt do not exist for the oldest Python.
        ("pip", "install", "--editable", ".[dev]", f"ray=={ray}"),
        ("compileall", "-q", "protocol", "tracing", "actors", "cluster"),
        ("pytest", "-n", "2", "-m", "not long", "-p", "no:cacheprovider"),
    ]
    for step in steps:
        done = call(venv / "bin/python", "-m", *step)
        assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5_000:]
