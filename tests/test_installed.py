"""The product as users get it: installed outside the checkout, and as the demo."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import need

pytestmark = pytest.mark.ray

ROOT = Path(__file__).parents[1]
FOLDERS = ("protocol", "tracing", "actors", "cluster")


def call(*command, cwd=None):
    subprocess.run([*map(str, command)], cwd=cwd, check=True, capture_output=True)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_copy_runs_a_job_beside_modules_with_our_names(cluster, tmp_path, source):
    copy, target = tmp_path / "copy", tmp_path / "venv"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    pip = (sys.executable, "-m", "pip")
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        need("git")
        git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-C", copy)
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            call(*git, *command)
        requirement = f"git+{copy.as_uri()}"

    # The new environment borrows our dependencies, but not our editable copy of Raykorn.
    venv.create(target)
    (packages,) = target.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--no-deps", "--no-build-isolation", "--ignore-installed")
    call(target / "bin/python", "-m", "pip", "install", *options, requirement, cwd=target)
    shutil.rmtree(copy)
    installed = {
        path.relative_to(packages / "raykorn") for path in (packages / "raykorn").rglob("*.py")
    }
    assert installed == {
        path.relative_to(ROOT) for f in FOLDERS for path in (ROOT / f).rglob("*.py")
    }

    (cluster.folder / "actors").mkdir()
    for name in ("cluster.py", "actors/__init__.py", "protocol.py", "ray.py"):
        (cluster.folder / name).write_text("raise SystemExit('the user\\'s module was imported')")
    cluster.program = str(target / "bin" / "raykorn")
    cluster.up()
    assert cluster.run("run", "echo", "hello").stdout == "hello\n"


def test_the_demo_runs_and_leaves_nothing():
    out = subprocess.check_output([sys.executable, ROOT / "examples" / "demo.py"], text=True)
    assert "the sum is 6" in out
    assert "placeholder-manager" in out
    assert out.endswith("Left now: 0.\n")
