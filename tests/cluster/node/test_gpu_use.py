"""The real runner reads GPUs through the real binding, from a stand-in for NVML."""

import pytest

from raykorn.cluster.launch import processes
from raykorn.cluster.node.runner.gpu_monitor import Reading
from raykorn.cluster.node.runner.gpu_use import STALE_AFTER, GpuUse
from tests.cluster.node.local_node import KEY, edit_code, local_node
from tests.nvml import CRASHES, FAILS, HANGS, StandInNvml
from tests.support import eventually, read

OTHER = "job-2.0.1"


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    edit_code(monkeypatch, "nvml/reader.py", b"INTERVAL = 1.0", b"INTERVAL = 0.01")
    edit_code(monkeypatch, "runner/server.py", b"TICK = 0.2", b"TICK = 0.02")
    edit_code(monkeypatch, "runner/meter.py", b"REPORT_AFTER = 2.0", b"REPORT_AFTER = 0.01")
    edit_code(monkeypatch, "runner/gpu_monitor.py", b"DELAY = 60.0", b"DELAY = 0.01")
    edit_code(monkeypatch, "runner/gpu_monitor.py", b"LINGER = 30.0", b"LINGER = 0.01")
    gpus = StandInNvml(tmp_path / "nvml", 4)
    for name, value in gpus.env.items():
        monkeypatch.setenv(name, value)
    return gpus


@pytest.fixture
def node(gpus, tmp_path, monkeypatch):
    with local_node(tmp_path, monkeypatch, visible_gpus="0,1,2,3") as node:
        yield node


def wait_for_utilization(node, key=KEY):
    event = node.wait_for_measured(lambda event: event["used"]["gpu_utilization"], key)
    return event["used"]["gpu_utilization"]


def stop(node, key=KEY):
    node.send("Stop", key)
    return node.wait_for_exit(key)["used"]["gpu_utilization"]


@pytest.mark.parametrize(
    "visible", ["3,1,2", f"{StandInNvml.uuid(3)},GPU-00000001,{StandInNvml.uuid(2)}"]
)
def test_utilization_is_the_average_of_the_tasks_own_gpus(gpus, tmp_path, monkeypatch, visible):
    for index, percent in enumerate([100, 20, 40, 90]):
        gpus.set(index, percent)
    with local_node(tmp_path, monkeypatch, visible) as node:
        node.start("sleep 600", devices=[0, 1])
        assert (wait_for_utilization(node), stop(node)) == (55, 55)


def test_idle_gpus_are_reported_at_once_and_so_is_their_return_to_work(gpus, node, monkeypatch):
    edit_code(monkeypatch, "runner/meter.py", b"REPORT_AFTER = 0.01", b"REPORT_AFTER = 600")
    node.start("sleep 600", devices=[0, 1])
    idle = node.wait_for_measured(lambda event: event["gpus_idle_since"])
    assert node.poll()[0]["at"] < idle["gpus_idle_since"] < idle["at"]
    assert idle["used"]["gpu_utilization"] == 0
    gpus.set(1, 100)
    node.wait_for_measured(lambda event: event["gpus_idle_since"] is None)
    assert 0 < stop(node) < 50


@pytest.mark.parametrize("behaviour", [FAILS, HANGS])
def test_a_broken_gpu_costs_only_its_own_figure(gpus, node, behaviour):
    gpus.set(0, behaviour)
    gpus.set(1, 70)
    node.start("sleep 600", devices=[0])
    node.start("sleep 600", OTHER, devices=[1])
    assert (wait_for_utilization(node, OTHER), stop(node)) == (70, None)


def test_nvml_that_hangs_delays_nothing_leaks_nothing_and_goes_with_the_last_task(gpus, node):
    gpus.set_init(HANGS)
    node.start("sleep 600", devices=[0])
    eventually(gpus.inits)
    node.start("ls /proc/$$/fd; true", OTHER, devices=[1])
    node.wait_for_exit(OTHER)
    assert read(node.state.output / "job-2/0.1.stdout").split() == ["0", "1", "2"]
    assert len(processes.owned(node.state, "nvml/")) == 1
    assert (stop(node), gpus.inits()) == (None, 1)
    eventually(lambda: not processes.owned(node.state, "nvml/"))


@pytest.mark.parametrize(("behaviour", "lines"), [(FAILS, 1), (CRASHES, 0)])
def test_nvml_that_does_not_start_is_tried_again_and_logged_once(gpus, node, behaviour, lines):
    gpus.set(0, 70)
    gpus.set_init(behaviour)
    node.start("sleep 600", devices=[0])
    eventually(lambda: gpus.inits() >= 3)
    gpus.set_init(0)
    assert wait_for_utilization(node) == 70
    assert read(node.folder / "runner.log").count("GPU utilisation is not measured") == lines


def test_an_index_names_no_gpu_among_mixed_models_unless_cuda_follows_the_bus(gpus, node):
    gpus.set(0, 70, model=1)
    node.start("sleep 600", devices=[0])
    node.start("sleep 600", OTHER, devices=[0, 1], env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    assert (wait_for_utilization(node, OTHER), stop(node)) == (35, None)


def idle_since_after_each(percents):
    """One reading comes each second, from time 0 on. None is a second with no reading."""
    use = GpuUse({"CUDA_VISIBLE_DEVICES": "0"})
    for now, percent in enumerate(percents):
        use.add([] if percent is None else [Reading(0, "GPU-0", "T", percent)], ["T"], now)
        yield use.idle_since


def test_short_pauses_are_never_idle_and_regular_long_ones_only_at_first():
    assert set(idle_since_after_each(([90] + [0] * 9) * 20)) == {None}
    assert set(idle_since_after_each(([90] + [1] * 29) * 20)) == {None, 1, 31}


def test_a_gpu_that_stops_answering_is_no_longer_idle():
    found = list(idle_since_after_each([0] * 10 + [None] * (int(STALE_AFTER) + 1)))
    assert found[-2:] == [0, None]
