"""Traces as a real Jaeger shows them."""

import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import permutations, takewhile
from urllib.parse import quote

import psutil
import pytest
from playwright.sync_api import expect

from raykorn.actors.runtime.actor import Failpoint
from raykorn.cluster.launch import jaeger, ports
from raykorn.cluster.launch.failpoints import set_failpoint
from raykorn.protocol.errors import BadInput
from raykorn.protocol.messages import ACTORS
from tests.cluster.live import UP, Cluster
from tests.support import HANG_TIMEOUT, eventually, fetch, need, read, reserved_port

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


def whole_trace(url, id, *names):
    """Its spans, once Jaeger has these and every span's parent."""

    def is_whole():
        found = fetch(f"{url}/api/traces/{id}")
        spans = spans_in(found["data"][0]) if found else []
        ids = {None, *(span["spanID"] for span in spans)}
        has_parents = {span["parent"] for span in spans} <= ids
        return has_parents and {span["operationName"] for span in spans} >= set(names) and spans

    return eventually(is_whole)


def named(spans, name):
    return next(span for span in spans if span["operationName"] == name)


@pytest.mark.ray
@pytest.mark.parametrize(
    "killed",
    [
        "core",
        "shim",
        pytest.param("dispatcher", marks=pytest.mark.long),
        pytest.param("placeholder-manager", marks=pytest.mark.long),
    ],
)
def test_a_gang_that_waits_through_a_kill_has_a_whole_trace_that_shows_it(traced, killed):
    holder, _ = traced.hold("holder", queue="root.two", cpu=2)
    job, url = traced.submit("true", gang=True, count=2, queue="root.two"), traced.jaeger
    epoch = traced.actor(killed)["epoch"]
    traced.kill(killed)
    eventually(lambda: f"restart {killed}" in traced.run("trace", f"{job}.1").stdout)
    traced.finish("holder", holder, job)
    view = traced.job(job)
    id = view["tasks"][1]["trace_id"]
    spans = whole_trace(url, id, "release", "receive allocation", "receive hand-over")
    assert {span["service"] for span in spans} == {f"raykorn-{name}" for name in ACTORS}
    assert f"{url}/trace/{id}" in traced.run("trace", f"{job}.1").stdout

    restart = named(whole_trace(url, id, f"restart {killed}"), f"restart {killed}")
    assert restart["parent"] == named(spans, "attempt")["spanID"]
    assert restart["tags"]["raykorn.cause"] == "its process died"
    for event, its_epoch, step in (
        ("stop", epoch, "release process"),
        ("start", epoch + 1, "links"),
    ):
        linked = whole_trace(url, restart["tags"][f"raykorn.{event}_trace"], step)
        assert named(linked, f"{event} {killed}")["tags"]["raykorn.epoch"] == str(its_epoch)

    of_job = whole_trace(url, view["trace_id"], "job", f"restart {killed}")
    links = {
        span["tags"]["raykorn.task_trace"] for span in of_job if span["operationName"] == "task"
    }
    assert links == {task["trace_id"] for task in view["tasks"]}
    assert f"task {job}.1" in traced.run("trace", job, "--own").stdout

    edges = fetch(f"{url}/api/dependencies?endTs={int(time.time() + 60)}000&lookback=36000000")
    services = [f"raykorn-{name}" for name in ACTORS]
    calls = {(edge["parent"], edge["child"]) for edge in edges["data"]}
    pairs = set(permutations(services, 2))
    assert calls & pairs == {pair for pair in pairs if "raykorn-dispatcher" in pair}

    tags = {"job": job, "queue": "root.two", "user": view["user"], "node": "a"}
    eventually(lambda: len(search(url, "shim", "run", **tags)) == 2)


@pytest.mark.ray
def test_jaegers_page_has_a_link_from_a_restart_to_the_actors_start(traced, browser):
    job, _ = traced.hold("held")
    traced.kill("core")
    eventually(lambda: "restart core" in traced.run("trace", job).stdout)
    traced.finish("held", job)
    whole_trace(traced.jaeger, id := traced.job(job)["tasks"][0]["trace_id"], "restart core")
    with browser.new_context() as context:
        context.set_default_timeout(HANG_TIMEOUT * 1000)
        page = context.new_page()
        page.goto(f"{traced.jaeger}/trace/{id}")
        page.locator(".endpoint-name", has_text="restart core").click()
        page.get_by_text("Tags").click()
        with context.expect_page() as opened:
            page.locator("tr", has_text="raykorn.start_trace").get_by_role("link").click()
        expect(opened.value.locator("h1")).to_contain_text("raykorn-core: start core")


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
    # A killed actor's steps are exported by its successor.
    spans = whole_trace(traced.jaeger, start[0]["traceID"], "tracing", "journal", "backend")
    assert error in str(named(spans, "start shim")["tags"])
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
    eventually(lambda: traced.run("trace", job).stdout.count("restart ") == len(ACTORS))
    traced.finish("kept", job)
    restarts = [f"restart {name}" for name in ACTORS]
    spans = arrived(traced, job, "submit", "allocate", "run", *restarts)
    assert spans["restart core"]["tags"]["raykorn.cause"] == "the scheduler was stopped"
    arrived(traced, traced.submit_command([sys.executable, "-c", OWN_SPAN]), "epoch 1")


@pytest.mark.long
@pytest.mark.ray
def test_the_actors_of_a_killed_supervisor_get_their_stops_from_the_next(traced):
    job, _ = traced.hold("orphaned")
    os.kill(traced.get("/status")["supervisor_pid"], signal.SIGKILL)
    eventually(lambda: not traced.state.is_locked())
    traced.run(*UP, "--jaeger")
    restart = arrived(traced, job, "restart core")["restart core"]
    stop = whole_trace(traced.jaeger, restart["tags"]["raykorn.stop_trace"], "stop core")
    assert "its supervisor died" in named(stop, "stop core")["tags"].values()
    traced.finish("orphaned", job)


@pytest.mark.ray
@pytest.mark.parametrize(
    ("options", "names"),
    [
        (("--actor", "core", "--at", "links"), ["stop core", "release process", "start core"]),
        pytest.param(
            ("--actor", "runner", "--at", "load"), ["start runner"], marks=pytest.mark.long
        ),
        pytest.param(
            ("--actor", "everything"), ["stop shim", "start shim"], marks=pytest.mark.long
        ),
    ],
    ids=["core", "runner", "everything"],
)
def test_chaos_prints_a_link_to_each_kills_trace_and_leaves_jaeger_open(tmp_path, options, names):
    need("jaeger-all-in-one")
    cluster = Cluster(tmp_path)
    cluster.env |= {
        "OTEL_SDK_DISABLED": "true",
        "http_proxy": f"http://127.0.0.1:{reserved_port()}",
    }
    with cluster.spawn("chaos", "--jaeger", *options, stderr=subprocess.STDOUT) as command:
        try:
            verdict = "".join(takewhile(lambda line: "until Ctrl-C" not in line, command.stdout))
            assert "PASSED" in verdict
            (url, kill), (_, canary) = re.findall(r"(http://\S+)/trace/(\w+)", verdict)
            spans = whole_trace(url, kill, f"kill {options[1]}", "SIGKILL", "first grant", *names)
            grant = named(spans, "first grant")
            starts = [span["startTime"] for span in spans if span["operationName"] in names]
            assert named(spans, "SIGKILL")["startTime"] < max(starts) < grant["startTime"]
            whole_trace(url, grant["tags"]["raykorn.task_trace"], "allocate")
            whole_trace(url, canary, "attempt")
        finally:
            command.send_signal(signal.SIGTERM)
    assert (command.returncode, cluster.processes()) == (0, [])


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
    cluster.env |= {"OTEL_TRACES_EXPORTER": "otlp,console", "OTEL_EXPORTER_OTLP_PROTOCOL": "GRPC"}
    assert "warning: OTEL_TRACES_EXPORTER: 'console' is not" in cluster.up().stderr
    cluster.wait(cluster.submit("true", count=500, cpu="10m", memory="1Mi"))
    cluster.run("down")
    log = read(cluster.state.logs / "supervisor.log")
    assert (log.count("failed={}"), "could not release nothing" in log) == (4, True)
