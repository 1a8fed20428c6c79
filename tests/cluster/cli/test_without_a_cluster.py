import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCENARIO = Path(__file__).parents[2] / "conformance" / "scenarios" / "max-leaf.json"
UP = ("up", "--config", "ray-config.yaml")


@pytest.mark.parametrize("command", ["status", "jobs", "queues", "audit", "submit true", "wait 1"])
def test_a_stopped_scheduler_is_one_message_and_status_3(cluster, command):
    assert "not running" in cluster.refuses(*command.split(), status=3)


def test_an_unreachable_url_is_named(cluster):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        cluster.env |= {"RAYKORN_URL": url, "RAYKORN_TOKEN": "t"}
        assert f"cannot reach the scheduler at {url}" in cluster.refuses("jobs", status=3)
        assert "RAYKORN_URL names another cluster" in cluster.refuses("down")
        del cluster.env["RAYKORN_URL"]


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


def test_config_check_and_replay_need_no_scheduler(cluster):
    assert "is valid" in cluster.run("config", "check", "queues.yaml").stdout
    cluster.run("config", "check", "ray-config.yaml", status=2)
    assert "1 of 1 scenarios hold" in cluster.run("replay", SCENARIO).stdout
    scenario = json.loads(SCENARIO.read_text())
    scenario["steps"][3]["allocations"]["a"] = 6
    (cluster.folder / "wrong.json").write_text(json.dumps(scenario, indent="\t"))
    assert "is 5, expected 6" in cluster.run("replay", "wrong.json", status=1).stdout


def test_client_commands_import_nothing_slow():
    script = "import sys, raykorn.cluster.cli.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert not {"ray", "pydantic", "fastapi", "opentelemetry"} & set(loaded)


def test_reading_an_actors_trace_from_the_state_folder_needs_no_ray():
    script = "import sys, raykorn.cluster.launch.actor_traces; print(*sys.modules)"
    assert (
        "ray"
        not in subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    )
