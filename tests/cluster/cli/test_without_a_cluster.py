import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from raykorn.protocol.queues.load import RECOMMENDED
from tests.cluster.cli.in_process import Cli
from tests.support import reserved_port

SCENARIO = Path(__file__).parents[2] / "conformance" / "scenarios" / "max-leaf.json"
UP = ("up", "--config", "ray-config.yaml")


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


def modules_loaded_by(module):
    script = f"import sys, {module}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True, cwd="/").split())


@pytest.mark.parametrize("command", ["status", "jobs", "queues", "audit", "submit true", "wait 1"])
def test_a_stopped_scheduler_is_one_message_and_status_3(cli, command):
    assert "not running" in cli.refuses(*command.split(), status=3)


def test_an_unreachable_url_is_named(cli):
    url = f"http://127.0.0.1:{reserved_port()}"
    cli.env |= {"RAYKORN_URL": url, "RAYKORN_TOKEN": "t"}
    assert f"cannot reach the scheduler at {url}" in cli.refuses("jobs", status=3)
    assert "RAYKORN_URL names another cluster" in cli.refuses("down")


def test_a_port_in_use_is_reported_before_anything_starts(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cluster.configure(port=taken.getsockname()[1])
        assert "is already in use" in cluster.refuses(*UP)


def test_broken_files_stop_up_with_their_place(cluster):
    (cluster.folder / "queues.yaml").write_text("partitions:\n- queues: [{name: a.b}]")
    assert "queues.yaml:2: queue root.a.b: name:" in cluster.refuses(*UP)
    cluster.configure(extra="backnd: ray")
    assert "ray-config.yaml:4: backnd: unknown key" in cluster.refuses(*UP)
    assert "none.yaml: cannot read it" in cluster.refuses("up", "--config", "none.yaml")


def test_a_damaged_journal_stops_up_and_is_left_alone(cluster):
    cluster.state.create()
    cluster.state.journal.write_text("not a database, but precious")
    assert f"the journal {cluster.state.journal} is damaged" in cluster.refuses(*UP)
    assert cluster.state.journal.read_text() == "not a database, but precious"


def test_config_check_and_replay_need_no_scheduler(cli):
    assert "is valid" in cli.run("config", "check", RECOMMENDED).stdout
    cli.run("config", "check", Path(__file__).parents[3] / "ray-config.yaml", status=2)
    assert "1 of 1 scenarios hold" in cli.run("replay", SCENARIO).stdout
    scenario = json.loads(SCENARIO.read_text())
    scenario["steps"][3]["allocations"]["a"] = 6
    (cli.folder / "wrong.json").write_text(json.dumps(scenario, indent="\t"))
    assert "is 5, expected 6" in cli.run("replay", "wrong.json", status=1).stdout


@pytest.mark.parametrize("module", ["raykorn.cluster.cli.app", "raykorn.cluster.client.client"])
def test_client_commands_and_the_python_client_import_nothing_slow(module):
    assert not {"ray", "pydantic", "fastapi", "opentelemetry", "yaml"} & modules_loaded_by(module)


def test_reading_an_actors_trace_from_the_state_folder_needs_no_ray():
    assert "ray" not in modules_loaded_by("raykorn.cluster.launch.actor_traces")
