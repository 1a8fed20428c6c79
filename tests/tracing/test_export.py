"""Which collectors the OTEL_* variables choose, and how spans get there."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from raykorn.tracing.export import chosen_export, proxy_exceptions
from tests.tracing.test_tracer import Collector

SHORT = {
    "exporter": "OTEL_TRACES_EXPORTER",
    "endpoint": "OTEL_EXPORTER_OTLP_ENDPOINT",
    "traces_endpoint": "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "protocol": "OTEL_EXPORTER_OTLP_PROTOCOL",
    "traces_protocol": "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL",
    "zipkin": "OTEL_EXPORTER_ZIPKIN_ENDPOINT",
    "disabled": "OTEL_SDK_DISABLED",
    "sampler": "OTEL_TRACES_SAMPLER",
    "ratio": "OTEL_TRACES_SAMPLER_ARG",
}
ONE_SPAN = """
import pathlib, sys
from raykorn.tracing.spans import SpanRecord
from raykorn.tracing.tracer import Tracer
tracer = Tracer("c", "shim", pathlib.Path(sys.argv[1]))
tracer.record([SpanRecord("job-1.0.1", "run", 1, 2)])
tracer.close(timeout=60)
"""


def variables(**given):
    return {SHORT.get(name, name): value for name, value in given.items()}


@pytest.mark.parametrize(
    ("given", "kinds", "warning"),
    [
        ({}, [], ""),
        ({"endpoint": "http://host:4317"}, ["grpc"], ""),
        ({"endpoint": "host:4317/"}, ["grpc"], ""),
        ({"endpoint": "http://host:4318"}, ["http/protobuf"], ""),
        ({"endpoint": "https://host/otlp"}, ["http/protobuf"], ""),
        ({"traces_endpoint": "https://host/v1/traces"}, ["http/protobuf"], ""),
        ({"endpoint": "http://host:4318", "protocol": " GRPC"}, ["grpc"], ""),
        ({"exporter": "otlp", "protocol": "?", "traces_protocol": "gRPC"}, ["grpc"], ""),
        ({"exporter": "otlp", "protocol": "http/json"}, ["http/protobuf"], "using http/protobuf"),
        ({"exporter": "otlp", "traces_protocol": "thrift"}, ["grpc"], "TRACES_PROTOCOL: 'thrift'"),
        ({"exporter": "Zipkin"}, ["zipkin"], ""),
        ({"exporter": "otlp, zipkin"}, ["grpc", "zipkin"], ""),
        ({"exporter": "console"}, [], "'console' is not otlp, zipkin or none"),
        ({"exporter": "otlp,console"}, ["grpc"], "'console'"),
        ({"exporter": "none", "endpoint": "http://host:4317"}, [], ""),
        ({"exporter": "otlp,console", "protocol": "?", "disabled": "TRUE"}, [], ""),
    ],
)
def test_what_is_not_understood_gives_a_warning_and_no_refusal(given, kinds, warning):
    export = chosen_export(variables(**given))
    assert list(export.collectors) == kinds
    assert [warning in text for text in export.warnings] == ([True] if warning else [])


def test_only_a_collector_on_loopback_is_taken_off_the_proxy():
    def exceptions(endpoint, **more):
        return proxy_exceptions(variables(endpoint=endpoint, **more))

    assert exceptions("http://127.0.0.1:4317") == {}
    assert exceptions("https://collector.example", https_proxy="http://proxy") == {}
    assert exceptions("localhost:4317", http_proxy="http://proxy", no_proxy="*") == {}
    assert exceptions("http://[::1]:4317", HTTPS_PROXY="http://proxy", NO_PROXY="a") == {
        "no_proxy": "a,::1",
        "NO_PROXY": "a,::1",
    }


@contextmanager
def http_server():
    """Yields its URL, and a list of the requests that it has had."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append((self.path, self.rfile.read(int(self.headers["Content-Length"] or 0))))
            self.send_response(200)
            self.end_headers()

        do_CONNECT = do_POST

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def send_a_span(folder, **given):
    theirs = ("otel_", "no_proxy", "no_grpc_proxy")
    env = {name: value for name, value in os.environ.items() if not name.lower().startswith(theirs)}
    command = [sys.executable, "-c", ONE_SPAN, folder]
    subprocess.run(command, env=env | variables(**given), check=True)


def test_spans_for_loopback_reach_each_kind_of_collector_past_a_proxy(tmp_path):
    with Collector() as grpc, http_server() as (url, got), http_server() as (proxy, proxied):
        both = {"exporter": "otlp,zipkin,console", "zipkin": f"{url}/spans", "http_proxy": proxy}
        send_a_span(tmp_path, endpoint=grpc.endpoint, **both)
        send_a_span(tmp_path, endpoint=f"{url}/otlp", http_proxy=proxy)
    assert proxied == []
    assert [span.name for _, span in grpc.spans] == ["run"]
    assert [path for path, _ in got] == ["/spans", "/otlp/v1/traces"]
    assert json.loads(got[0][1])[0]["name"] == "run"


@pytest.mark.parametrize(("sampler", "ratio"), [("xray", ""), ("traceidratio", "50")])
def test_a_sampler_that_is_not_understood_keeps_every_span(tmp_path, sampler, ratio):
    with Collector() as collector:
        send_a_span(tmp_path, endpoint=collector.endpoint, sampler=sampler, ratio=ratio)
    assert len(collector.spans) == 1
