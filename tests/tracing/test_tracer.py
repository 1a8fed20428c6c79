"""Span ids, sampling, the local store, and export to a real collector."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from raykorn.protocol.errors import BadInput
from raykorn.tracing.export import chosen_exporter
from raykorn.tracing.otel import Exporter
from raykorn.tracing.spans import RUN, SUBMIT, Span, SpanRecord, Step, trace_id
from raykorn.tracing.store import SpanStore, read_trace
from raykorn.tracing.tracer import Tracer


class Collector(otlp_grpc.TraceServiceServicer):
    """A real OTLP receiver on loopback."""

    def __init__(self):
        self.spans = []
        self._server = grpc.server(ThreadPoolExecutor(2))
        otlp_grpc.add_TraceServiceServicer_to_server(self, self._server)
        self.endpoint = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait()

    def Export(self, request, context):
        for batch in request.resource_spans:
            names = {a.key: a.value.string_value for a in batch.resource.attributes}
            self.spans += [
                (names["service.name"], span) for scope in batch.scope_spans for span in scope.spans
            ]
        return otlp.ExportTraceServiceResponse()


def test_actors_derive_the_same_ids_independently(tmp_path):
    shim, core = Tracer("c", "shim", tmp_path), Tracer("c", "core", tmp_path)
    shim.record([SpanRecord("job-1.0.1", SUBMIT, 1, 2), SpanRecord("job-1.0.2", RUN, 3, 4)])
    shim.record([SpanRecord("job-1.0.2", SUBMIT, 1, 2)])  # sent again after a restart
    core.record(
        [SpanRecord("job-1.0.1", "allocate", 2, 3), SpanRecord("job-1.1.1", "allocate", 2, 3)]
    )
    for tracer in (shim, core):
        tracer.close(timeout=30)
    root, allocate, run = read_trace(tmp_path, trace_id("c", "job-1.0"))
    assert (root.parent_id, allocate.parent_id, run.parent_id) == (None, root.span_id, root.span_id)
    assert shim.traceparent("job-1.0.2") == f"00-{run.trace_id}-{run.span_id}-01"


def test_every_actor_samples_the_same_tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.1")
    tracers = [Tracer("c", actor, tmp_path) for actor in ("shim", "core")]
    shim, core = ([n for n in range(1000) if t.sampled(f"job-1.{n}.1")] for t in tracers)
    for tracer in tracers:
        tracer.close(timeout=30)
    assert shim == core
    assert 60 < len(shim) < 140


def test_a_disabled_sdk_records_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    tracer = Tracer("c", "shim", tmp_path)
    tracer.record([SpanRecord("job-1.0.1", RUN, 1, 2)])
    tracer.record_lifecycle("shim", 1, "start", [Step("links", 1, 2)], Step("start shim", 1, 2))
    tracer.close(timeout=30)
    assert (tracer.traceparent("job-1.0.1")[-3:], list(tmp_path.iterdir())) == ("-00", [])


def test_an_actor_with_no_collector_or_sampler_does_not_import_the_sdk():
    script = """
import pathlib, sys
from raykorn.tracing.tracer import Tracer
assert Tracer("c", "shim", pathlib.Path()).sampled("job-1.0.1")
assert "opentelemetry" not in sys.modules
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)


def test_spans_reach_a_collector_by_otlp(tmp_path, monkeypatch):
    with Collector() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.endpoint)
        tracer = Tracer("c", "shim", tmp_path)
        tracer.record([SpanRecord("job-1.0.1", RUN, 1, 2, {"node": "a"}, "exit status 3")])
        tracer.close(timeout=30)
    ((service, span),) = collector.spans
    assert (service, span.name, span.status.message) == ("raykorn-shim", RUN, "exit status 3")
    assert span.trace_id.hex() == trace_id("c", "job-1.0")


def test_a_collector_that_hangs_holds_up_neither_recording_nor_the_store(tmp_path, monkeypatch):
    answer = threading.Event()
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setattr(Exporter, "write", lambda *_: answer.wait())
    tracer = Tracer("c", "shim", tmp_path)
    tracer.record([SpanRecord("job-1.0.1", RUN, 1, 2)])
    tracer.close(timeout=0.1)
    tracer._writers[0].join()
    assert len(read_trace(tmp_path, trace_id("c", "job-1.0"))) == 1
    answer.set()
    tracer.close(timeout=30)


def test_the_store_keeps_only_the_newest_and_survives_damage(tmp_path):
    (tmp_path / "shim.db").write_bytes(b"garbage" * 999)
    store = SpanStore(tmp_path, "shim", kept=10)
    store.write([Span("s", "n", "t", str(n), "p", n, n, {}, "") for n in range(50)])
    store.close()
    assert [span.start for span in read_trace(tmp_path, "t")] == list(range(40, 50))


def test_the_exporter_follows_the_environment():
    assert chosen_exporter({}) is None
    assert chosen_exporter({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4317"}) == "grpc"
    assert (
        chosen_exporter({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}) == "http/protobuf"
    )
    assert chosen_exporter({"OTEL_TRACES_EXPORTER": "zipkin"}) == "zipkin"
    with pytest.raises(BadInput, match="OTEL_TRACES_EXPORTER"):
        chosen_exporter({"OTEL_TRACES_EXPORTER": "jaeger"})
