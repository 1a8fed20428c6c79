"""Decides from the standard OTEL_* variables whether spans go to a collector, and how."""

from collections.abc import Mapping

from raykorn.protocol.errors import BadInput, quote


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
    # With no protocol named, OTLP/HTTP's usual port or path shows that it was meant.
    looks_http = otlp("ENDPOINT").rstrip("/").endswith((":4318", "/v1/traces"))
    protocol = otlp("PROTOCOL") or ("http/protobuf" if looks_http else "grpc")
    if protocol not in ("grpc", "http/protobuf"):
        raise BadInput(
            f"OTEL_EXPORTER_OTLP_PROTOCOL: {quote(protocol)} is not grpc or http/protobuf"
        )
    return protocol
