"""Decides from the standard OTEL_* variables whether spans go to a collector, and how.

As OpenTelemetry's specification asks, a value that is not understood gives a warning, and is
otherwise ignored. Such variables are often set for other programs.
"""

import ipaddress
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from raykorn.protocol.errors import quote

GRPC, HTTP, ZIPKIN = "grpc", "http/protobuf", "zipkin"
_EXPORTERS = {"otlp": "otlp", "zipkin": ZIPKIN, "zipkin_json": ZIPKIN, "none": "none"}
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy")


class Export(NamedTuple):
    # By kind, which is GRPC, HTTP or ZIPKIN: the collector's URL, or else the SDK's default host.
    collectors: dict[str, str]
    warnings: list[str]


def is_disabled(environ: Mapping[str, str]) -> bool:
    return environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def chosen_export(environ: Mapping[str, str]) -> Export:
    export = Export({}, [])
    if is_disabled(environ):
        return export
    given = [name.strip().lower() for name in environ.get("OTEL_TRACES_EXPORTER", "").split(",")]
    names = {_EXPORTERS[name] for name in given if name in _EXPORTERS}
    export.warnings.extend(
        f"OTEL_TRACES_EXPORTER: {quote(name)} is not otlp, zipkin or none, and is ignored"
        for name in given
        if name and name not in _EXPORTERS
    )
    endpoint = _otlp_setting(environ, "ENDPOINT")[1]
    if "otlp" in names or (endpoint and not names):
        export.collectors[_protocol(environ, endpoint, export.warnings)] = endpoint or "localhost"
    if ZIPKIN in names:
        export.collectors[ZIPKIN] = environ.get("OTEL_EXPORTER_ZIPKIN_ENDPOINT") or "localhost"
    return export


def proxy_exceptions(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that keep the spans for a collector on loopback away from a proxy."""
    hosts = filter(_is_loopback, map(_host, chosen_export(environ).collectors.values()))
    if not any(name.lower() in _PROXIES and value for name, value in environ.items()):
        return {}
    found = {}
    # Clients take the first of these that is set, so each gets what it would have read before.
    listed = {"no_proxy": environ.get("no_proxy") or environ.get("NO_PROXY", "")}
    listed |= {name: environ[name] for name in ("NO_PROXY", "no_grpc_proxy") if name in environ}
    for host in hosts:
        for name, value in listed.items():
            if value != "*" and host not in value.split(","):
                found[name] = listed[name] = f"{value},{host}".lstrip(",")
    return found


def _otlp_setting(environ: Mapping[str, str], setting: str) -> tuple[str, str]:
    """The name of the variable that applies to traces, and its value."""
    name = f"OTEL_EXPORTER_OTLP_TRACES_{setting}"
    name = name if environ.get(name, "").strip() else f"OTEL_EXPORTER_OTLP_{setting}"
    return name, environ.get(name, "").strip()


def _protocol(environ: Mapping[str, str], endpoint: str, warnings: list[str]) -> str:
    variable, given = _otlp_setting(environ, "PROTOCOL")
    if given.lower() in (GRPC, HTTP):
        return given.lower()
    # gRPC has no paths, and 4318 is the usual port of OTLP over HTTP.
    address, _, path = endpoint.rpartition("//")[2].partition("/")
    is_http = path.strip("/") or address.endswith(":4318") or given.lower().startswith("http")
    protocol = HTTP if is_http else GRPC
    if given:
        warnings.append(f"{variable}: {quote(given)} is not {GRPC} or {HTTP}; using {protocol}")
    return protocol


def _host(endpoint: str) -> str:
    try:
        return urlsplit(endpoint if "//" in endpoint else f"//{endpoint}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
