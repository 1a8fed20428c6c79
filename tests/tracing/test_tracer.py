"""Span ids, sampling, the local store, and export to a real collector."""

import errno
import os
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import msgspec
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from raykorn.tracing import spans as span_ids
from raykorn.tracing.otel import Exporter
from raykorn.tracing.spans import ATTEMPT, RUN, SUBMIT, SpanRecord, Step, span_of, trace_id
from raykorn.tracing.store import MAX_SPANS, SpanStore, read_lifecycle_traces, read_traces
from raykorn.tracing.tracer import MAX_BATCH, Tracer
from tests.support import eventually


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


def read_trace(folder, task):
    return read_traces(folder, "c", [task])[0]


def test_actors_derive_the_same_ids_independently(tmp_path):
    shim, core = Tracer("c", "shim", tmp_path), Tracer("c", "core", tmp_path)
    shim.record([SpanRecord("job-1.0.1", SUBMIT, 1, 2), SpanRecord("job-1.0.2", RUN, 3, 4)])
    shim.record([SpanRecord("job-1.0.2", SUBMIT, 1, 2)])  # sent again after a restart
    shim.record([SpanRecord("job-1.0.2", ATTEMPT, 1.5, 4, parent=SUBMIT)])
    core.record([SpanRecord(key, "allocate", 2, 3) for key in ("job-1.0.2+1", "job-1.1.1")])
    for tracer in (shim, core):
        tracer.close(timeout=30)
    root, attempt, allocate, run = read_trace(tmp_path, "job-1.0")
    assert (root.parent_id, attempt.parent_id) == (None, root.span_id)
    assert allocate.parent_id == run.parent_id == attempt.span_id
    assert shim.traceparent("job-1.0.2") == f"00-{run.trace_id}-{run.span_id}-01"


def test_every_actor_samples_the_same_tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.1")
    tracers = [Tracer("c", actor, tmp_path) for actor in ("shim", "core")]
    shim, core = ([n for n in range(1000) if t.sampled(f"job-1.{n}.1")] for t in tracers)
    for tracer, name in zip(tracers, (RUN, "allocate"), strict=True):
        tracer.record([SpanRecord(f"job-1.{n}.1", name, 1, 2) for n in range(1000)])
        tracer.close(timeout=30)
    stored = read_traces(tmp_path, "c", [f"job-1.{n}" for n in range(1000)])
    assert shim == core
    assert {n: len(trace) for n, trace in enumerate(stored) if trace} == dict.fromkeys(shim, 2)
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
    monkeypatch.setattr(Exporter, "write_records", lambda *_: answer.wait())
    tracer = Tracer("c", "shim", tmp_path)
    tracer.record([SpanRecord("job-1.0.1", RUN, 1, 2)])
    tracer.close(timeout=0.1)
    tracer._storing.join()
    assert len(read_trace(tmp_path, "job-1.0")) == 1
    answer.set()
    tracer.close(timeout=30)


def test_the_store_keeps_only_the_newest_and_survives_damage(tmp_path):
    (tmp_path / "shim.db").write_bytes(b"garbage" * 999)
    store = SpanStore(tmp_path, "c", "shim", kept=10)
    for first in range(0, 50, 5):
        store.write_records(
            [SpanRecord(f"job-1.0.{n}", RUN, n, n) for n in range(first, first + 5)]
        )
    records = (SpanRecord(f"job-2.0.{n}", RUN, n, n) for n in range(50))
    store.write_spans([span_of("c", "shim", record, 0) for record in records])
    store.close()
    for task in ("job-1.0", "job-2.0"):
        assert [span.start for span in read_trace(tmp_path, task)] == list(range(40, 50))


def test_a_stored_span_reads_back_whole_and_only_in_its_own_task_and_cluster(tmp_path):
    about = {"node": "a", "pod": "", "exit_code": 0, "flag": True, "share": 0.5}
    records = [
        SpanRecord("job-1.1.1", SUBMIT, 1, 2, links=(f"00-{'a' * 32}-{'b' * 16}-01",)),
        SpanRecord("job-1.1.2+3", "allocate", 3, 4, about, "failed", ("job-2.0.1",)),
        SpanRecord("job-1.10.1", RUN, 1, 2),
        SpanRecord("job-11.1.1", RUN, 1, 2),
    ]
    store = SpanStore(tmp_path, "c", "core")
    store.write_records(records)
    store.close()
    whole = [span_of("c", "core", record, 0) for record in records]
    assert read_traces(tmp_path, "c", ["job-1.1", "job-1.2"]) == [whole[:2], []]
    assert read_traces(tmp_path, "c", ["job-11.1", "job-1.10"]) == [whole[3:], whole[2:3]]
    assert read_traces(tmp_path, "another", ["job-1.1"]) == [[]]


def test_a_trace_that_an_earlier_release_began_is_continued(tmp_path):
    submit, run = SpanRecord("job-1.0.1", SUBMIT, 1, 2), SpanRecord("job-1.0.1", RUN, 3, 4)
    root = span_of("c", "shim", submit, 0)
    with closing(sqlite3.connect(tmp_path / "shim.db")) as db, db:
        db.execute("CREATE TABLE spans (trace_id, span_id, body, UNIQUE (trace_id, span_id))")
        row = (root.trace_id, root.span_id, msgspec.msgpack.encode(root))
        db.execute("INSERT INTO spans VALUES (?, ?, ?)", row)
    assert read_trace(tmp_path, "job-1.0") == [root]
    tracer = Tracer("c", "shim", tmp_path)
    tracer.record([submit, run])
    tracer.close(timeout=30)
    assert read_trace(tmp_path, "job-1.0") == [root, span_of("c", "shim", run, 0)]


def test_a_burst_keeps_its_newest_spans_and_the_actors_start_and_computes_no_id(
    tmp_path, monkeypatch
):
    tracer, count = Tracer("c", "shim", tmp_path), MAX_SPANS + 2 * MAX_BATCH
    burst = [SpanRecord(f"job-1.{n}.1", RUN, 1) for n in range(count)]
    tracer.record_lifecycle("shim", 1, "start", [], Step("start shim", 1, 2))
    with monkeypatch.context() as patch:
        patch.delattr(span_ids, "blake2b")
        tracer.record(burst)
        tracer.close(timeout=30)
    oldest, kept, newest = read_traces(
        tmp_path, "c", [f"job-1.{n}" for n in (1999, 2000, count - 1)]
    )
    assert (len(oldest), len(kept), len(read_trace(tmp_path, "shim/1/start"))) == (0, 1, 1)
    assert newest[0].end > 1  # it ended when it was recorded
    with closing(sqlite3.connect(tmp_path / "shim.db")) as db:
        assert db.execute("SELECT count(*) FROM batches").fetchone() == (MAX_SPANS // MAX_BATCH,)


KILLED = """
import os, pathlib, sys
from raykorn.tracing import tracer
from raykorn.tracing.spans import SpanRecord, Step
tracer.BATCH_DELAY = 1000
own = tracer.Tracer("c", "core", pathlib.Path(sys.argv[1]))
own.record_lifecycle("core", 1, "start", [Step("links", 1, 2)], None)
for index in range(3):
    own.record([SpanRecord(f"job-1.{index}.1", "allocate", 1, 2)])
os.kill(os.getpid(), 9)
"""


def test_the_next_incarnation_passes_on_what_a_killed_one_had_recorded(tmp_path, monkeypatch):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == -9
    (spool,) = tmp_path.iterdir()
    with spool.open("ab") as file:
        file.write(b"\0\0\0\x40\x92\x91")  # an entry that the kill cut short
    (start,) = read_lifecycle_traces(tmp_path, "c", ["core/1/start"])
    assert [span.name for span in start] == ["links"]
    with Collector() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.endpoint)
        for _ in range(2):  # the second finds nothing left
            Tracer("c", "core", tmp_path).close(timeout=30)
    assert [span.name for _, span in collector.spans] == ["links", *["allocate"] * 3]
    assert [len(read_trace(tmp_path, f"job-1.{index}")) for index in range(3)] == [1, 1, 1]
    assert list(tmp_path.glob("*.spool")) == []


def test_the_spool_is_bounded_while_a_collector_hangs(tmp_path, monkeypatch):
    answer, asked = threading.Event(), threading.Event()
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setattr(Exporter, "write_records", lambda *_: asked.set() or answer.wait())
    monkeypatch.setattr("raykorn.tracing.tracer.SPOOLED_FOR_EXPORT", 2)
    tracer = Tracer("c", "shim", tmp_path)
    for index in range(8):
        tracer.record([SpanRecord(f"job-1.{index}.1", RUN, 1, 2)])
        eventually(lambda index=index: asked.is_set() and read_trace(tmp_path, f"job-1.{index}"))
    eventually(lambda: len(list(tmp_path.glob("*.spool"))) == 3)  # one is being exported
    answer.set()
    tracer.close(timeout=30)
    assert list(tmp_path.glob("*.spool")) == []


def test_a_disk_that_refuses_the_spool_loses_no_span(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("raykorn.tracing.spool.FileIO", refuse)
    tracer = Tracer("c", "shim", tmp_path)
    for name in (SUBMIT, RUN):
        tracer.record([SpanRecord("job-1.0.1", name, 1, 2)])
    tracer.close(timeout=30)
    assert len(read_trace(tmp_path, "job-1.0")) == 2
