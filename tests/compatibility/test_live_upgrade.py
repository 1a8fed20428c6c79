"""Each release, built from git's history, beside today's code."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.cluster.live import Cluster, eventually
from tests.compatibility import observed, stored
from tests.compatibility.driver import Driver
from tests.compatibility.interface import breaking_changes

pytestmark = [pytest.mark.ray, pytest.mark.long, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
FOLDERS = ("protocol", "tracing", "actors", "cluster")

# Each task notes its start, and writes a line before, during and after the scheduler's absence.
TASK = """\
name=$RAYKORN_JOB_ID.$RAYKORN_TASK_INDEX
await() { until [ -e $1 ]; do sleep 0.1; done; }
echo $$ >>$name.starts
echo before; await down; echo during; echo an error >&2; touch $name.wrote
await $1; echo after; exit $2
"""
RAY_PROGRAM = """\
import os, pathlib, time, ray

@ray.remote(num_cpus=1)
class Counter:
    count = 0
    def next(self):
        self.count += 1
        return self.count

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.1)

name = os.environ["RAYKORN_JOB_ID"] + ".0"
with open(name + ".starts", "a") as starts:
    print(os.getpid(), file=starts)
ray.init()
counter = Counter.remote()
print("before", ray.get(counter.next.remote()))
wait_for("down")
print("during", ray.get(counter.next.remote()))
pathlib.Path(name + ".wrote").touch()
wait_for("upgraded")
print("after", ray.get(ray.remote(lambda count: count).remote(counter.next.remote())))
raise SystemExit(9)
"""


def call(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def build_wheel(source):
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", source / "dist")
    call(sys.executable, "-m", "pip", "wheel", *options, source)
    (wheel,) = (source / "dist").glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def release_wheel(recording, tmp_path_factory):
    git = ["git", "-C", ROOT]
    lookup = [*git, "cat-file", "-e", f"{recording.commit}^{{commit}}"]
    if not shutil.which("git") or subprocess.run(lookup, capture_output=True).returncode:
        reason = f"this needs git, and a clone whose history has {recording.commit}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    source = tmp_path_factory.mktemp("release")
    call("tar", "-x", "-C", source, input=call(*git, "archive", recording.commit))
    return build_wheel(source)


@pytest.fixture(scope="module")
def todays_wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("today")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    return build_wheel(source)


class Installation:
    """An environment that borrows our dependencies, but not our editable copy of Raykorn."""

    def __init__(self, folder):
        venv.create(folder)
        self.python = folder / "bin" / "python"
        self.program = folder / "bin" / "raykorn"
        (self._packages,) = folder.glob("lib/python*/site-packages")
        (self._packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def install(self, wheel):
        options = ("--no-deps", "--no-index", "--force-reinstall")
        call(self.python, "-m", "pip", "install", *options, wheel, cwd=self._packages)

    def sources(self):
        return sources_in(self._packages / "raykorn")


def sources_in(root):
    files = (path for name in FOLDERS for path in (root / name).rglob("*.py"))
    return {path.relative_to(root): path.read_bytes() for path in files}


@pytest.fixture
def installation(release_wheel, tmp_path_factory):
    installation = Installation(tmp_path_factory.mktemp("venv"))
    installation.install(release_wheel)
    return installation


def test_tasks_that_the_release_left_running_are_adopted(installation, todays_wheel, tmp_path):
    """The upgrade is in place, as users make it: the Ray that stays up starts the new actors."""
    (tmp_path / "task.sh").write_text(TASK)
    (tmp_path / "program.py").write_text(RAY_PROGRAM)
    with Cluster(tmp_path) as cluster:
        (tmp_path / "ray-config.yaml").write_text(stored.RAY_CONFIG)
        cluster.program = str(installation.program)
        raykorn = Driver(tmp_path, cluster.env, installation.program)
        raykorn.up()

        def submit(*arguments):
            return raykorn.run("submit", *arguments).stdout.decode().strip()

        half = ("--cpu", "0.5")
        program = submit("--ray", "--cpu", 2, "--", installation.python, "program.py")
        gang = submit("--gang", "--count", 2, *half, "--", "sh", "task.sh", "upgraded", 0)
        single = submit("--resource", "licence=1", *half, "--", "sh", "task.sh", "upgraded", 7)
        early = submit(*half, "--", "sh", "task.sh", "down", 5)  # it ends during the upgrade
        cancelled = submit(*half, "--", "sh", "task.sh", "never", 0)
        waiting = submit("--resource", "licence=1", *half, "--", "echo", "its turn")
        ids = (program, gang, single, early, cancelled)
        tasks = [f"{gang}.1", *(f"{id}.0" for id in ids)]
        eventually(lambda: all("before" in raykorn.stdout(task) for task in tasks))
        before = {task: raykorn.job(task)["tasks"][0] for task in tasks}

        assert raykorn.json("down", "--keep-tasks")["tasks_kept"]
        (tmp_path / "down").touch()
        eventually(lambda: all((tmp_path / f"{task}.wrote").exists() for task in tasks))
        installation.install(todays_wheel)
        assert installation.sources() == sources_in(ROOT)
        raykorn.up()

        assert raykorn.wait(early)["state"] == "failed"
        states = {id: raykorn.job(id)["state"] for id in (program, gang, single, cancelled)}
        assert states == dict.fromkeys(states, "running")
        assert raykorn.job(waiting)["state"] == "pending"  # the adopted task holds the licence
        raykorn.run("cancel", cancelled)
        (tmp_path / "upgraded").touch()
        ended = {id: raykorn.wait(id)["state"] for id in (*ids, waiting)}
        assert ended == {
            **dict.fromkeys((gang, waiting), "succeeded"),
            **dict.fromkeys((program, single, early), "failed"),
            cancelled: "cancelled",
        }

        whole = "before\nduring\nafter\n"
        expected = {
            f"{program}.0": (9, "before 1\nduring 2\nafter 3\n"),
            f"{gang}.0": (0, whole),
            f"{gang}.1": (0, whole),
            f"{single}.0": (7, whole),
            f"{early}.0": (5, whole),
            f"{cancelled}.0": (143, "before\nduring\n"),
        }
        for task, (exit_code, stdout) in expected.items():
            (after,) = raykorn.job(task)["tasks"]
            assert (after["exit_code"], raykorn.stdout(task)) == (exit_code, stdout), task
            for key in ("attempt", "runs", "node", "trace_id"):
                assert after[key] == before[task][key], task
            assert len((tmp_path / f"{task}.starts").read_text().split()) == 1, task
        assert raykorn.run("logs", single).stderr == b"an error\n"
        assert raykorn.call("GET", "/v1/audit")["differences"] == []
        assert [a["restarts"] for a in raykorn.call("GET", "/v1/status")["actors"]] == [0] * 4


def test_simulated_tasks_are_adopted_too(installation, todays_wheel, tmp_path):
    with Cluster(tmp_path) as cluster:
        (tmp_path / "ray-config.yaml").write_text("backend: simulated\n" + stored.RAY_CONFIG)
        cluster.program = str(installation.program)
        raykorn = Driver(tmp_path, cluster.env, installation.program)
        raykorn.up()
        kept = raykorn.run("submit", "--", "sleep", 3600).stdout.decode().strip()
        eventually(lambda: raykorn.job(kept)["tasks"][0]["state"] == "running")
        (before,) = raykorn.job(kept)["tasks"]

        raykorn.run("down", "--keep-tasks")
        installation.install(todays_wheel)
        raykorn.up()

        raykorn.run("run", "--gang", "--count", 2, "--", "true")
        (after,) = raykorn.job(kept)["tasks"]
        assert (after["state"], after["runs"]) == ("running", before["runs"])
        assert raykorn.call("GET", "/v1/audit")["differences"] == []
        raykorn.run("cancel", kept)
        assert raykorn.wait(kept)["state"] == "cancelled"


def test_the_releases_client_and_command_work_with_todays_server(recording, installation, tmp_path):
    with Cluster(tmp_path) as cluster:
        recording.copy_to(tmp_path)
        raykorn = Driver(tmp_path, cluster.env)
        raykorn.up()
        stored.resume(raykorn)
        seen = observed.observe(raykorn, installation.python)
    for part in observed.PARTS:
        assert breaking_changes(recording.interface(part), seen[part]) == []


def test_chaos_prints_the_same_fields(recording, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAYKORN_")}
    current = observed.observe_chaos(Driver(tmp_path, env))
    assert breaking_changes(recording.interface("chaos"), current) == []
