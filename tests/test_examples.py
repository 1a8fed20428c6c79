"""Each example, as its docstring says to run it."""

import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.cluster.live import Cluster
from tests.support import need, need_module

pytestmark = [pytest.mark.ray, pytest.mark.long]  # `make test` has the demo, in test_installed.py

ROOT = Path(__file__).parents[1]


@contextmanager
def own_network(folder):
    """Yields a function that runs a command line in a network namespace with loopback alone.

    PyTorch's store listens on every interface, so the examples must have no other.
    """
    for program in ("unshare", "nsenter", "ip"):
        need(program)
    hold = ["unshare", "-rn", "sh", "-c", "ip link set lo up && echo && cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(hold, **pipes) as holder,
        Cluster(folder) as cluster,
    ):
        if not holder.stdout.readline():
            pytest.skip("this machine allows no network namespace")
        enter = ["nsenter", "-t", str(holder.pid), "-U", "-n", "--preserve-credentials"]
        env = cluster.env | {"PATH": f"{Path(sys.executable).parent}:{cluster.env['PATH']}"}

        def run(line):
            done = subprocess.run(
                enter + shlex.split(line), env=env, cwd=ROOT, text=True, capture_output=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        yield run


@pytest.fixture
def isolated(tmp_path):
    """For the examples that start their own cluster."""
    with own_network(tmp_path) as run:
        yield run


@pytest.fixture(scope="session")
def with_example_queues(tmp_path_factory):
    with own_network(tmp_path_factory.mktemp("examples")) as run:
        run("raykorn up --config ray-config.yaml")
        yield run
        run("raykorn audit")
        run("raykorn down")


@pytest.fixture
def run(with_example_queues):
    """For the examples that need the cluster of ray-config.yaml."""
    return with_example_queues


def usage_of(example):
    lines = (ROOT / "examples" / example).read_text().splitlines()
    return next(line.strip("# ") for line in lines if "raykorn run" in line)


def test_a_running_cluster_is_joined_and_left_as_it_was(isolated):
    output = isolated("python examples/join.py")
    assert all(f"/{node}/raykorn-node-" in output for node in ("left", "right"))
    assert output.count("No module named 'raykorn'") == output.count("crunch.py") == 2
    assert output.endswith("3 nodes still run, with 0 folders of ours\n")


def test_native_tasks_and_ours_never_hold_more_than_the_node_has(isolated):
    assert isolated("python examples/native_task.py") == "12 native, 7 ours, 3 of 3 CPUs at most\n"


def test_a_ray_script_granted_two_cpus_runs_two_tasks_at_once(run):
    assert "100 tasks, at most 2 at once" in run(usage_of("ray_program.py"))


def test_data_tune_and_train_stay_within_the_grant(run):
    need_module("pyarrow")
    lines = [line for line in run(usage_of("ray_libraries.py")).splitlines() if " runs, " in line]
    assert [line.partition(":")[0] for line in lines] == ["Data", "Tune", "Train"]
    assert all("at most 1 " in line or "at most 2 " in line for line in lines)
    (groups,) = {line.rpartition(" in ")[2] for line in lines}
    assert (groups[:8], "," in groups) == ("raykorn-", False)


@pytest.mark.timeout(600)  # four processes import the library, twice
@pytest.mark.parametrize("library", ["torchrun", "accelerate", "lightning"])
def test_a_gang_trains_one_model_is_preempted_and_resumes(run, library):
    need_module("torch" if library == "torchrun" else library)
    output = run(f"python examples/preempted_training.py {library}")
    results = re.findall(r"rank (\d) of 4, from step (\d+): (.*)", output)
    assert sorted(rank for rank, _, _ in results) == list("0123"), output
    ((first_step, line),) = {(step, line) for _, step, line in results}
    assert (0 < int(first_step) < 40, line) == (True, "y = 2.00x + 1.00")
    assert re.search(r"succeeded in attempt [2-9], on nodes \['a', 'b'\]", output)


def test_a_torch_member_has_every_variable_that_the_real_torchrun_sets(run):
    need_module("torch")
    submit = "raykorn run --queue root.ml --count 2"

    def names(line):
        return set(re.findall(r"(?m)^(?:\[\S+\] )?(\w+)=", run(line)))

    by_torchrun = names("torchrun --master-port 29555 --no-python env") - names("env")
    assert {"LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"} <= by_torchrun
    assert by_torchrun - names(f"{submit} --torch -- env") == set()


def test_a_driver_ends_its_workers(run):
    assert run(usage_of("groups.yaml")).count("is ready") == 3


def test_functions_run_as_jobs(run):
    assert run("python examples/executor.py").splitlines() == [
        "[4, 168, 9592]",
        "ValueError('the limit is negative')",
    ]


@pytest.mark.timeout(1200)  # 1,000 jobs run one by one, so the usual timeout would test speed
def test_a_burst_runs_in_order_and_waiting_jobs_hold_nothing(run):
    _, footprint, order = run("python examples/burst.py 1200").splitlines()
    # The running job's capacity may be in several blocks, and so may a little that is idle.
    assert re.fullmatch(r".* behind one job: [1-4] placement groups?, 1 process", footprint)
    assert order == "1,000 succeeded; by priority, then age: True"
