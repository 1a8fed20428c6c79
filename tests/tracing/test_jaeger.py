"""Traces as a real Jaeger shows them."""

import ipaddress
import json
import signal
import sys
from contextlib import ExitStack
from urllib.parse import quote

import psutil
import pytest

from raykorn.actors.runtime.actor import Failpoint
from raykorn.cluster.launch import jaeger, ports
from raykorn.cluster.launch.failpoints import set_failpoint
from raykorn.protocol.errors import BadInput
from raykorn.protocol.messages import ACTORS
from tests.cluster.live import UP, Cluster
from tests.support import eventually, fetch, need, read, reserved_port

OWN_SPAN = """
import os
from opentelemetry import propagate
from opentelemetry.exporter.zipkin.json import ZipkinExporter
from opentelemetry.sdk.trace import TracerProvider, export
provider = TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(ZipkinExporter()))
parent = propagate.extract({"traceparent": os.environ["TRACEPARENT"]})
provider.get_tracer("task").start_span("epoch 1", parent).end()
"""


@pytest.fixture(scope="session")
def with_jaeger(tmp_path_factory):
    need("jaeger-all-in-one")
    with Cluster(tmp_path_factory.mktemp("traced")) as cluster:
        cluster.run(*UP, "--jaeger")
        cluster.jaeger = cluster.get("/status")["jaeger_url"]
        yield cluster


@pytest.fixture
def traced(with_jaeger, tmp_path):
    return with_jaeger.in_folder(tmp_path)


def spans_in(trace):
    return [
        span
        | {
            "service": trace["processes"][span["processID"]]["serviceName"],
            "tags": {tag["key"]: tag["value"] for tag in span["tags"]},
            "parent": span["references"][0]["spanID"] if span["references"] else None,
        }
        for span in trace["spans"]
    ]


def spans_by_name(cluster, task):
    id = cluster.job(task)["tasks"][0]["trace_id"]
    found = fetch(f"{cluster.jaeger}/api/traces/{id}")
    return {span["operationName"]: span for span in spans_in(found["data"][0])} if found else {}


def search(url, service, operation, **tags):
    tagged = quote(json.dumps({f"raykorn.{name}": value for name, value in tags.items()}))
    query = f"service=raykorn-{service}&operation={quote(operation)}&tags={tagged}"
    return [spans_in(trace) for trace in fetch(f"{url}/api/traces?{query}")["data"]]


def arrived(cluster, task, *names):
    """The task's spans by name, once Jaeger has all of these."""

    def all_there():
        spans = spans_by_name(cluster, task)
        return spans.keys() >= set(names) and spans

    return eventually(all_there)


@pytest.mark.ray
@pytest.mark.parametrize("killed", [None, "shim", pytest.param("core", marks=pytest.mark.long)])
def test_a_gang_members_trace_has_all_four_services_and_no_missing_parent(traced, killed):
    job, _ = traced.hold("gang", gang=True, count=2, queue="root.two")
    if killed:
        traced.kill(killed)
    traced.finish("gang", job)
    spans = arrived(
        traced, f"{job}.1", "submit", "run", "release", "placeholder", "dispatch release"
    )
    assert {span["service"] for span in spans.values()} == {f"raykorn-{name}" for name in ACTORS}
    assert {span["parent"] for span in spans.values()} == {None, spans["submit"]["spanID"]}
    user = traced.get("/whoami")["user"]
    tags = {"job": job, "queue": "root.two", "user": user, "node": "a"}
    eventually(lambda: len(search(traced.jaeger, "shim", "run", **tags)) >= 2)
    assert len(search(traced.jaeger, "shim", "run", **tags)) == 2
    assert (
        f"{traced.jaeger}/trace/{spans['run']['traceID']}" in traced.run("trace", f"{job}.1").stdout
    )


@pytest.mark.ray
def test_a_caller_is_linked_a_tasks_own_span_nests_and_a_failure_shows(traced):
    traced.env["TRACEPARENT"] = f"00-{'a' * 32}-{'b' * 16}-01"
    job = traced.run("submit", "--", sys.executable, "-c", OWN_SPAN + "exit(3)").stdout.strip()
    spans = arrived(traced, job, "submit", "run", "epoch 1")
    assert spans["submit"]["tags"]["raykorn.linked_traces"] == "a" * 32
    assert spans["epoch 1"]["parent"] == spans["run"]["spanID"]
    assert "exit status 3" in spans["run"]["tags"].values()


@pytest.mark.ray
@pytest.mark.parametrize(
    ("action", "error"),
    [
        ("fail", "a fault was injected"),
        pytest.param("kill", "its process died", marks=pytest.mark.long),
    ],
)
def test_a_start_that_does_not_finish_is_a_trace_of_its_steps(traced, action, error):
    epoch = str(traced.actor("shim")["epoch"] + 1)
    set_failpoint(traced.state.failpoints, "shim", Failpoint("recovery", action))
    traced.kill("shim")
    service = "shim" if action == "fail" else "supervisor"  # a killed actor cannot report it
    (start,) = eventually(lambda: search(traced.jaeger, service, "start shim", epoch=epoch))
    spans = {span["operationName"]: span for span in start}
    assert spans.keys() >= {"start shim", "tracing", "journal", "backend"}
    assert error in str(spans["start shim"]["tags"])
    if action == "fail":
        (stop,) = eventually(lambda: search(traced.jaeger, "shim", "stop shim", epoch=epoch))
        assert {"release backend", "release journal"} <= {span["operationName"] for span in stop}
    assert error in traced.run("trace", "shim").stdout


@pytest.mark.long
@pytest.mark.ray
def test_jaeger_and_its_traces_and_address_survive_down_with_keep_tasks(traced):
    job, _ = traced.hold("kept")
    arrived(traced, job, "submit")
    traced.run("down", "--keep-tasks")
    traced.run(*UP, "--jaeger")
    assert traced.get("/status")["jaeger_url"] == traced.jaeger
    traced.finish("kept", job)
    arrived(traced, job, "submit", "allocate", "run")
    arrived(traced, traced.submit_command([sys.executable, "-c", OWN_SPAN]), "epoch 1")


def test_jaeger_runs_on_loopback_until_it_is_told_to_stop(tmp_path):
    need("jaeger-all-in-one")
    with Cluster(tmp_path).spawn("jaeger") as command:
        try:
            url = command.stdout.readline().rpartition("=")[2].strip()
            (server,) = psutil.Process(command.pid).children()
            assert "data" in fetch(f"{url}/api/services")
            addresses = [connection.laddr.ip for connection in server.net_connections()]
            assert len(addresses) >= 9
            assert all(ipaddress.ip_address(ip).is_loopback for ip in addresses)
        finally:
            command.send_signal(signal.SIGTERM)
    assert not server.is_running()


@pytest.mark.parametrize(
    "help",
    [
        "  --config   Locations to the config files",
        "  --query.http-server.host-port string\n  --collector.otlp.grpc.host-port string\n",
    ],
)
def test_a_newer_jaeger_is_sent_otlp_and_a_missing_one_is_explained(tmp_path, monkeypatch, help):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BadInput, match="Download one"):
        jaeger.plan(tmp_path, ExitStack())
    (tmp_path / "jaeger").write_text(f"#!/bin/sh\necho '{help}'")
    (tmp_path / "jaeger").chmod(0o755)
    (tmp_path / "second").mkdir()
    with ExitStack() as reserved:
        plan = jaeger.plan(tmp_path, reserved)
        # A second Jaeger that starts at the same moment must not be given the same ports.
        assert jaeger.plan(tmp_path / "second", reserved).ui != plan.ui
        with pytest.raises(OSError, match="in use"):
            ports.reserve(int(plan.collector.rpartition(":")[2]))
    assert plan.environment["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] == f"http://{plan.collector}"
    settings = " ".join(plan.command) + read(tmp_path / "jaeger.json")
    assert all(
        address.startswith("127.0.0.1:") and address in settings
        for address in (plan.ui, plan.collector)
    )


@pytest.mark.long
@pytest.mark.ray
def test_a_collector_that_is_down_holds_up_neither_work_nor_down(cluster):
    cluster.configure(extra="backend: simulated")
    cluster.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{reserved_port()}"
    cluster.up()
    cluster.wait(cluster.submit("true", count=500, cpu="10m", memory="1Mi"))
    cluster.run("down")
    log = read(cluster.state.logs / "supervisor.log")
    assert (log.count("failed={}"), "could not release nothing" in log) == (4, True)
