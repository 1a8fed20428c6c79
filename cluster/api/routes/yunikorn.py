"""YuniKorn's read API. The core's `queries/reports` give most of its JSON."""

import hashlib
import platform
import re
import time
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Literal

import yaml
from fastapi import APIRouter, Request, Response

from raykorn.actors.core.queries.reports.common import nanoseconds
from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.cluster.api.metrics import CONTENT_TYPE, exposition
from raykorn.cluster.api.replies import reply
from raykorn.cluster.api.routes.context import Anyone
from raykorn.cluster.api.service import Service, core_timeout
from raykorn.cluster.api.spool import spooled_reply
from raykorn.protocol.actor_calls import Json
from raykorn.protocol.errors import BadInput, NotFound, Unavailable, quote
from raykorn.protocol.messages import AppState
from raykorn.protocol.queues.config import ROOT
from raykorn.protocol.queues.export import as_yunikorn_json
from raykorn.protocol.yamlfile import Document

router = APIRouter()
PARTITION = "/ws/v1/partition/{partition}"
IDS_PER_CALL = 1000
ACTIVE = [state.lower() for state in AppState if state not in (AppState.COMPLETED, AppState.FAILED)]


@router.get("/ws/v1/clusters")
async def clusters(service: Anyone) -> Response:
    return reply(await _clusters(service))


@router.get("/ws/v1/partitions")
async def partitions(service: Anyone) -> Response:
    return reply(await _partitions(service))


@router.get(f"{PARTITION}/placementrules")
async def placement_rules(service: Anyone, partition: str) -> Response:
    return reply(await service.reports.rules_report(partition))


@router.get(f"{PARTITION}/queues")
async def queues(service: Anyone, partition: str) -> Response:
    return reply(await service.reports.queue_report(partition, ROOT, subtree=True))


@router.get(f"{PARTITION}/applications/{{state}}")
@router.get(f"{PARTITION}/queue/{{queue:path}}/applications")
@router.get(f"{PARTITION}/queue/{{queue:path}}/applications/{{state}}")
async def applications(
    request: Request, service: Anyone, partition: str, status: str = ""
) -> Response:
    queue, state = (
        request.path_params.get("queue", ""),
        request.path_params.get("state", "active").lower(),
    )
    allowed = ["active"] if queue else ["active", "rejected", "completed"]
    if state not in allowed:
        raise BadInput(f"the state {quote(state)} is not one of {', '.join(allowed)}")
    if state == "active" and status.lower() not in ("", *ACTIVE):
        raise BadInput(f"the status {quote(status)} is not one of {', '.join(ACTIVE)}")
    wanted = status.lower() if state == "active" else ""
    pages = _applications(service, partition, state, queue, wanted)
    return await spooled_reply(request, service.state.path, pages)


@router.get(f"{PARTITION}/application/{{id}}")
@router.get(f"{PARTITION}/queue/{{queue:path}}/application/{{id}}")
async def application(request: Request, service: Anyone, partition: str, id: str) -> Response:
    return reply(
        await service.reports.application_report(
            partition, id, request.path_params.get("queue", "")
        )
    )


@router.get(f"{PARTITION}/queue/{{queue:path}}")
async def queue(request: Request, service: Anyone, partition: str, queue: str) -> Response:
    return reply(
        await service.reports.queue_report(partition, queue, "subtree" in request.query_params)
    )


@router.get(f"{PARTITION}/nodes")
async def nodes(request: Request, service: Anyone, partition: str) -> Response:
    return await spooled_reply(request, service.state.path, _nodes(service, partition))


@router.get(f"{PARTITION}/node/{{name}}")
async def node(service: Anyone, partition: str, name: str) -> Response:
    return reply(await service.reports.node_report(partition, name))


@router.get(f"{PARTITION}/usage/{{kind}}")
async def usage_of_all(
    service: Anyone, partition: str, kind: Literal["users", "groups"]
) -> Response:
    found = await service.reports.usage_report(partition, "user" if kind == "users" else "group")
    return reply(list(found.values()))


@router.get(f"{PARTITION}/usage/{{kind}}/{{name:path}}")
async def usage_of_one(
    service: Anyone, partition: str, kind: Literal["user", "group"], name: str
) -> Response:
    if (found := (await service.reports.usage_report(partition, kind)).get(name)) is None:
        raise NotFound(f"the {kind} {quote(name)} has nothing running")
    return reply(found)


@router.get("/ws/v1/scheduler/node-utilizations")
async def node_utilizations(service: Anyone) -> Response:
    return reply(
        [
            {
                "clusterId": service.cluster,
                "partition": name,
                "utilizations": await service.reports.utilization_report(name),
            }
            for name in await service.reports.partitions()
        ]
    )


@router.get("/ws/v1/history/{kind}")
async def history(service: Anyone, kind: Literal["apps", "containers"]) -> Response:
    return reply(_history(service, kind))


@router.get("/ws/v1/scheduler/healthcheck")
async def healthcheck(service: Anyone) -> Response:
    status = await service.supervisor.status()
    not_running = [f"the {a.name} is {a.state}" for a in status.actors if a.state != "running"]
    try:
        async with core_timeout(5):  # the recount itself takes time
            violations = [
                fault
                for name in await service.reports.partitions()
                for fault in await service.reports.violations(name)
            ]
    except Unavailable as error:
        violations = [str(error)]
    checks = [
        _check("Actors", "Check that the four actors run", not_running),
        _check(
            "Consistency of data",
            "Recount every node, queue and application from its allocations",
            violations,
        ),
    ]
    if status.backend == "kubernetes":
        errors = [status.config_error] if status.config_error else []
        # With earlier queues in force it still schedules, and a probe that restarted it would harm.
        check = _check("Configuration", "Check that queues are in force", errors)
        checks.append(check | {"Succeeded": status.scheduling})
    if status.admission_url:
        errors = [status.admission_error] if status.admission_error else []
        checks.append(_check("Admission", "Check that the API server calls the webhook", errors))
    return reply({"Healthy": all(check["Succeeded"] for check in checks), "HealthChecks": checks})


@router.get("/ws/v1/config")
async def config(request: Request, service: Anyone) -> Response:
    text = service.settings().text
    if "application/json" in request.headers.get("accept", ""):
        return reply(await _config(service))

    def with_checksum() -> str:
        data = yaml.safe_load(text) | {"checksum": _checksum(text)}
        return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)

    return Response(await in_thread(with_checksum), media_type="application/x-yaml; charset=UTF-8")


@router.post("/ws/v1/validate-conf")
async def validate_config(request: Request, service: Anyone) -> Response:
    try:
        text = (await request.body()).decode("utf-8-sig")
        await service.read_queues(text, "queues.yaml")
    except (BadInput, UnicodeError) as error:
        return reply({"allowed": False, "reason": str(error).encode(errors="replace").decode()})
    checksum = _checksum(text)
    stated = re.search(r"(?m)^checksum:\W*(\w+)", text)
    return reply(
        {
            "allowed": True,
            "checksum": checksum,
            "checksumMatch": bool(stated and stated[1] == checksum),
        }
    )


@router.get("/ws/v1/metrics")
async def metrics(service: Anyone) -> Response:
    return Response(await exposition(service), media_type=CONTENT_TYPE)


@router.get("/ws/v1/fullstatedump")
@router.get("/debug/fullstatedump")
async def state_dump(request: Request, service: Anyone) -> Response:
    reports = service.reports
    names = await reports.partitions()
    applications = (
        page
        for state in ("active", "completed", "rejected")
        for name in names
        async for page in _applications(service, name, state, queue="", status="")
    )
    dump = {
        "timestamp": nanoseconds(time.time()),
        "partitions": await _partitions(service),
        "applications": applications,
        "appHistory": _history(service, "apps"),
        "nodes": [{"partitionName": name, "nodesInfo": _nodes(service, name)} for name in names],
        "clusterInfo": await _clusters(service),
        "containerHistory": _history(service, "containers"),
        "queues": [await reports.queue_report(name, ROOT, subtree=True) for name in names],
        "config": await _config(service),
        "placementRules": [
            {"partition": name, "rules": await reports.rules_report(name)} for name in names
        ],
    }
    return await spooled_reply(request, service.state.path, dump)


async def _applications(
    service: Service, partition: str, state: str, queue: str, status: str
) -> AsyncIterator[list[Json]]:
    """A page at a time, so that the core goes on scheduling between the pages."""
    ids, first = await service.reports.application_ids(partition, state, queue, status), 0
    while following := ids[first : first + IDS_PER_CALL]:
        page, used = await service.reports.applications_page(partition, state, following)
        yield page
        first += used


async def _nodes(service: Service, partition: str) -> AsyncIterator[list[Json]]:
    after = ""
    while page := await service.reports.nodes_page(partition, after):
        yield page
        after = page[-1]["nodeID"]


async def _clusters(service: Service) -> list[Json]:
    build = {
        "rmId": service.cluster,
        "buildVersion": version("raykorn"),
        "arch": platform.machine(),
    }
    about = {"startTime": nanoseconds(service.started), "rmBuildInformation": [build]}
    return [
        about | {"partition": name, "clusterName": service.config.backend}
        for name in await service.reports.partitions()
    ]


async def _partitions(service: Service) -> list[Json]:
    about = {"clusterId": service.cluster, "lastStateTransitionTime": nanoseconds(service.started)}
    return [
        about | await service.reports.partition_report(name)
        for name in await service.reports.partitions()
    ]


def _history(service: Service, kind: str) -> list[Json]:
    name = "totalApplications" if kind == "apps" else "totalContainers"
    return [
        {
            "timestamp": nanoseconds(sample.time),
            name: str(sample.jobs if kind == "apps" else sample.tasks),
        }
        for sample in service.last_day
    ]


async def _config(service: Service) -> Json:
    text = service.settings().text
    converted = await in_thread(lambda: as_yunikorn_json(Document(text, "queues.yaml").data))
    return converted | {"Checksum": _checksum(text)}


def _checksum(text: str) -> str:
    without_its_own = re.sub(r"(?m)^checksum:.*\n?", "", text)
    return hashlib.sha256(without_its_own.encode()).hexdigest().upper()


def _check(name: str, description: str, faults: list[str]) -> Json:
    message = "; ".join(faults[:20]) or "Nothing is wrong"
    return {
        "Name": name,
        "Succeeded": not faults,
        "Description": description,
        "DiagnosisMessage": message,
    }
