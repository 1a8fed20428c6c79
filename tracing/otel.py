"""Everything that uses the OpenTelemetry SDK: its exporters and its samplers.

The SDK is slow to import, so an actor imports this only if a collector or a sampler is configured.
"""

from collections.abc import Callable

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags

from raykorn.tracing.export import GRPC, ZIPKIN
from raykorn.tracing.spans import SUBMIT, Span, SpanRecord, service_name, span_of

_SCOPE = InstrumentationScope("raykorn")


def configured_sampler() -> Callable[[str], bool]:
    """Tells by a trace's id whether OTEL_TRACES_SAMPLER keeps it."""
    sampler = TracerProvider(shutdown_on_exit=False).sampler
    return lambda trace: sampler.should_sample(None, int(trace, 16), SUBMIT).decision.is_sampled()


class Exporter:
    """Sends spans to collectors of these kinds, which `chosen_export` names."""

    def __init__(self, kinds: list[str], cluster: str, actor: str) -> None:
        self._kinds = kinds
        self._cluster = cluster
        self._actor = actor
        service = service_name(actor)
        self._resource = Resource.create({SERVICE_NAME: service, "raykorn.cluster": cluster})
        self._exporters: dict[str, SpanExporter] = {}  # by kind, each made on first use

    def write_records(self, records: list[SpanRecord]) -> None:
        self.write_spans([span_of(self._cluster, self._actor, one, now=0.0) for one in records])

    def write_spans(self, spans: list[Span]) -> None:
        converted, failure = [self._to_otel(span) for span in spans], None
        for kind in self._kinds:
            try:
                if kind not in self._exporters:
                    self._exporters[kind] = _create_exporter(kind)
                self._exporters[kind].export(converted)
            except Exception as error:  # the other collector still gets them
                failure = error
        if failure:
            raise failure

    def close(self) -> None:
        for exporter in self._exporters.values():
            exporter.shutdown()

    def _to_otel(self, span: Span) -> ReadableSpan:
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


def _create_exporter(kind: str) -> SpanExporter:
    # Each exporter is slow to import, so only those that are used are imported.
    if kind == ZIPKIN:
        from opentelemetry.exporter.zipkin.json import ZipkinExporter

        return ZipkinExporter()
    if kind == GRPC:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()
