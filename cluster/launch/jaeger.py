"""How to run whichever Jaeger is on PATH: in memory, with every listener on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.cluster.launch import ports, processes
from raykorn.cluster.launch.watchdog import LEAST_SHARE, machine_share
from raykorn.cluster.node.runner.procfs import environment
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import BadInput, RaykornError
from raykorn.tracing.spans import LINK_ATTRIBUTES

UI_VARIABLE = "RAYKORN_JAEGER_URL"
PLAN_VARIABLE = "RAYKORN_JAEGER_PLAN"  # in its own environment, for the next supervisor
USUAL_PORT = 16686
MAX_TRACES = 100_000
START_TIMEOUT = 60.0
HOW_TO_GET_IT = (
    "there is no `jaeger` or `jaeger-all-in-one` on PATH. Download one from"
    " https://www.jaegertracing.io/download/, or: conda install -c conda-forge jaeger-all-in-one"
)


class Plan(NamedTuple):
    """How to start one Jaeger, and where it will listen."""

    command: list[str]
    ui: str  # host:port
    collector: str  # host:port
    settings: dict[str, str]  # the variables that send spans there

    @property
    def environment(self) -> dict[str, str]:
        return self.settings | {UI_VARIABLE: f"http://{self.ui}"}


def plan(folder: Path, reserved: ExitStack) -> Plan:
    """Its ports are held by `reserved`, which must stay open until Jaeger listens on them.

    Its configuration files are written to the folder.
    """
    ui_config = _write_ui_config(folder / "jaeger-ui.json")
    for program in filter(None, map(shutil.which, ("jaeger", "jaeger-all-in-one"))):
        try:
            help = subprocess.run(
                [program, "--help"], capture_output=True, text=True, timeout=30
            ).stdout
        except (OSError, subprocess.TimeoutExpired) as error:
            raise BadInput(f"{program} does not run: {error}") from None
        if "--query.http-server.host-port" in help:
            return _for_version_1(program, help, ui_config, reserved)
        if "--config" in help:
            return _for_version_2(program, folder / "jaeger.json", ui_config, reserved)
    raise BadInput(HOW_TO_GET_IT)


@contextmanager
def running() -> Iterator[tuple[Plan, subprocess.Popen[bytes]]]:
    """A Jaeger that belongs to no cluster. It is killed on the way out."""
    with ExitStack() as owned:
        folder = Path(owned.enter_context(tempfile.TemporaryDirectory()))
        new, output = plan(folder, owned), owned.enter_context((folder / "log").open("wb"))
        process = subprocess.Popen(new.command, stdout=output, stderr=output)
        owned.callback(process.wait)
        owned.callback(process.kill)
        wait_until_ready(new, process, folder / "log")
        yield new, process


async def adopt_or_start(state: StateDir) -> Plan:
    # Reuse a running one: adopted tasks send to its address, and it has their traces' roots.
    for earlier, _ in await in_thread(partial(processes.owned, state, processes.JAEGER)):
        if found := _plan_of(earlier.pid):
            return found
    await in_thread(partial(processes.kill_all, state, processes.JAEGER))
    log, marks = state.logs / "jaeger.log", processes.mark(state, processes.JAEGER)
    with ExitStack() as reserved, log.open("wb") as output:
        new = await in_thread(partial(plan, state.logs, reserved))
        env = os.environ | marks | {PLAN_VARIABLE: json.dumps(new)}
        process = subprocess.Popen(
            new.command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env
        )
        await in_thread(partial(wait_until_ready, new, process, log))
    return new


def _plan_of(pid: int) -> Plan | None:
    """The plan of a Jaeger that an earlier supervisor started, if it still listens."""
    if not (text := environment(pid).get(PLAN_VARIABLE)):
        return None
    found = Plan(*json.loads(text))
    return found if _listens(found.ui) and _listens(found.collector) else None


def wait_until_ready(plan: Plan, process: subprocess.Popen[bytes], log: Path) -> None:
    waited = 0.0  # on a loaded machine, time counts for less
    while not all(map(_listens, (plan.ui, plan.collector))):
        if process.poll() is not None or waited > START_TIMEOUT:
            last = log.read_text(errors="replace").strip().rpartition("\n")[2][:400]
            raise RaykornError(f"Jaeger did not start: {last}")
        time.sleep(0.05)
        waited += 0.05 * max(machine_share(), LEAST_SHARE)


def _write_ui_config(file: Path) -> Path:
    """It makes links of the attributes that name other traces."""
    patterns = [
        {"type": "tags", "key": name, "url": f"/trace/#{{{name}}}", "text": "Open this trace"}
        for name in LINK_ATTRIBUTES
    ]
    file.write_text(json.dumps({"linkPatterns": patterns}))
    return file


def _for_version_1(program: str, help: str, ui_config: Path, reserved: ExitStack) -> Plan:
    """Its listeners differ from release to release, so its own help says which there are."""
    flags = set(re.findall(r"(?m)^\s+(--[\w.-]*host-port)\s", help))
    flags = {flag for flag in flags if not flag.startswith("--reporter.")}  # not listeners
    ui, *others = _reserve_addresses(1 + len(flags), reserved)
    chosen = dict(zip(sorted(flags), others, strict=True)) | {"--query.http-server.host-port": ui}
    command = [
        program,
        f"--memory.max-traces={MAX_TRACES}",
        f"--query.ui-config={ui_config}",
        *(f"{k}={v}" for k, v in chosen.items()),
    ]
    if collector := chosen.get("--collector.otlp.grpc.host-port"):
        return Plan([*command, "--collector.otlp.enabled"], ui, collector, _otlp(collector))
    collector = chosen["--collector.zipkin.host-port"]  # it predates OTLP
    endpoint = f"http://{collector}/api/v2/spans"
    settings = {"OTEL_TRACES_EXPORTER": "zipkin", "OTEL_EXPORTER_ZIPKIN_ENDPOINT": endpoint}
    return Plan(command, ui, collector, settings)


def _for_version_2(program: str, file: Path, ui_config: Path, reserved: ExitStack) -> Plan:
    ui, query, collector = _reserve_addresses(3, reserved)
    query_service = {
        "storage": {"traces": "memory"},
        "ui": {"config_file": str(ui_config)},
        "http": {"endpoint": ui},
        "grpc": {"endpoint": query},
    }
    config = {
        "receivers": {"otlp": {"protocols": {"grpc": {"endpoint": collector}}}},
        "exporters": {"jaeger_storage_exporter": {"trace_storage": "memory"}},
        "extensions": {
            "jaeger_storage": {"backends": {"memory": {"memory": {"max_traces": MAX_TRACES}}}},
            "jaeger_query": query_service,
        },
        "service": {
            "extensions": ["jaeger_storage", "jaeger_query"],
            "pipelines": {
                "traces": {"receivers": ["otlp"], "exporters": ["jaeger_storage_exporter"]}
            },
            "telemetry": {"metrics": {"level": "none"}},
        },
    }
    file.write_text(json.dumps(config))  # JSON is YAML
    return Plan([program, f"--config=file:{file}"], ui, collector, _otlp(collector))


def _otlp(collector: str) -> dict[str, str]:
    return {
        "OTEL_TRACES_EXPORTER": "otlp",
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://{collector}",
    }


def _reserve_addresses(count: int, reserved: ExitStack) -> list[str]:
    """The first has Jaeger's usual port, if that is free."""
    try:
        first = reserved.enter_context(ports.reserve(USUAL_PORT))
    except OSError:
        first = reserved.enter_context(ports.reserve())
    others = [reserved.enter_context(ports.reserve()) for _ in range(count - 1)]
    return ["{}:{}".format(*one.getsockname()) for one in (first, *others)]


def _listens(address: str) -> bool:
    host, _, port = address.partition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0
