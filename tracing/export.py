"""Sends spans to a collector, as the standard OTEL_* variables say."""

from collections.abc import Mapping

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags

from raykorn.protocol.errors import BadInput, quote
from raykorn.tracing.spans import Span

_SCOPE = InstrumentationScope("raykorn")


def chosen_exporter(environ: Mapping[str, str]) -> str | None:
    """`grpc`, `http/protobuf`, `zipkin`, or None when no collector is named."""

    def otlp(setting: str) -> str:
        specific = environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{setting}")
        return (specific or environ.get(f"OTEL_EXPORTER_OTLP_{setting}", "")).strip()

    name = environ.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    if name == "none" or not (name or otlp("ENDPOINT")):
        return None
    if name in ("zipkin", "zipkin_json"):
        return "zipkin"
    if name not in ("", "otlp"):
        raise BadInput(f"OTEL_TRACES_EXPORTER: {quote(name)} is not otlp, zipkin or none")
    # Port 4318 and the path of the HTTP protocol say which was meant.
    looks_http = otlp("ENDPOINT").rstrip("/").endswith((":4318", "/v1/traces"))
    protocol = otlp("PROTOCOL") or ("http/protobuf" if looks_http else "grpc")
    if protocol not in ("grpc", "http/protobuf"):
        raise BadInput(
            f"OTEL_EXPORTER_OTLP_PROTOCOL: {quote(protocol)} is not grpc or http/protobuf"
        )
    return protocol


class Exporter:
    def __init__(self, kind: str, service: str, cluster: str) -> None:
        self._kind = kind
        self._resource = Resource.create({SERVICE_NAME: service, "raykorn.cluster": cluster})
        self._exporter: SpanExporter | None = None

    def write(self, spans: list[Span]) -> None:
        self._exporter = self._exporter or _make(self._kind)
        self._exporter.export([self._readable(span) for span in spans])

    def close(self) -> None:
        if self._exporter:
            self._exporter.shutdown()

    def _readable(self, span: Span) -> ReadableSpan:
        def context(span_id: str, trace_id: str = span.trace_id) -> SpanContext:
            sampled = TraceFlags(TraceFlags.SAMPLED)
            return SpanContext(int(trace_id, 16), int(span_id, 16), False, sampled)

        return ReadableSpan(
            span.name,
            context(span.span_id),
            context(span.parent_id) if span.parent_id else None,
            self._resource,
            span.attributes,
            links=[Link(context(id, trace)) for trace, id in span.links],
            status=Status(StatusCode.ERROR, span.error) if span.error else Status(),
            start_time=int(span.start * 1e9),
            end_time=int(span.end * 1e9),
            instrumentation_scope=_SCOPE,
        )


def _make(kind: str) -> SpanExporter:
    # Each takes long to import, and at most one is needed.
    if kind == "zipkin":
        from opentelemetry.exporter.zipkin.json import ZipkinExporter

        return ZipkinExporter()
    if kind == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()
