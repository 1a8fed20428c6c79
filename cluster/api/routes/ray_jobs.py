"""The routes of Ray's Jobs API. Their paths and replies are Ray's."""

import asyncio
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request, Response, WebSocket, WebSocketDisconnect

from raykorn.cluster.api.ray_jobs.jobs import RayJobs
from raykorn.cluster.api.ray_jobs.packages import Packages
from raykorn.cluster.api.ray_jobs.submission import RaySubmission, to_spec
from raykorn.cluster.api.replies import read, reply
from raykorn.cluster.api.routes.context import Anyone, CallersJobs
from raykorn.cluster.api.spool import spooled_reply
from raykorn.protocol.errors import NotFound

API_VERSION = "4"  # Ray's number for the version that has `delete`
RAY_VERSION = version("ray")
POLICY_VIOLATION = 1008  # a WebSocket's close code

router = APIRouter(prefix="/api")


async def _ray_jobs(service: Anyone, jobs: CallersJobs) -> RayJobs:
    return RayJobs(service, jobs)


async def _packages(request: Request, service: Anyone) -> Packages:
    return Packages(service.uploads, request.user.user)


CallersRayJobs = Annotated[RayJobs, Depends(_ray_jobs)]
CallersPackages = Annotated[Packages, Depends(_packages)]
PackageName = Annotated[str, Path(pattern=r"^[^./\x00][^/\x00]*$", max_length=200)]


@router.get("/version")
async def ray_version(service: Anyone) -> Response:
    session = f"raykorn-{service.cluster}"
    versions = {"version": API_VERSION, "ray_version": RAY_VERSION, "ray_commit": ""}
    return reply(versions | {"session_name": session})


@router.get("/packages/gcs/{name}")
async def has_package(packages: CallersPackages, name: PackageName) -> Response:
    if not packages.has(name):
        raise NotFound(f"package {name} has not been uploaded")
    return Response()


@router.put("/packages/gcs/{name}")
async def upload_package(
    request: Request, packages: CallersPackages, name: PackageName
) -> Response:
    await packages.store(name, request.stream())
    return Response()


@router.post("/jobs/")
async def submit_ray_job(
    request: Request, service: Anyone, jobs: CallersRayJobs, packages: CallersPackages
) -> Response:
    spec = await to_spec(await read(request, RaySubmission), service.config.defaults, packages)
    id = await jobs.submit(spec)
    return reply({"job_id": id, "submission_id": id})


@router.get("/jobs/")
async def list_ray_jobs(request: Request, service: Anyone, jobs: CallersRayJobs) -> Response:
    return await spooled_reply(request, service.state.path, jobs.listed())


@router.get("/jobs/{id}")
async def get_ray_job(jobs: CallersRayJobs, id: str) -> Response:
    return reply(await jobs.details(id))


@router.post("/jobs/{id}/stop")
async def stop_ray_job(jobs: CallersRayJobs, id: str) -> Response:
    return reply({"stopped": await jobs.stop(id)})


@router.delete("/jobs/{id}")
async def delete_ray_job(jobs: CallersRayJobs, id: str) -> Response:
    await jobs.delete(id)
    return reply({"deleted": True})


@router.get("/jobs/{id}/logs")
async def ray_job_log(jobs: CallersRayJobs, id: str) -> Response:
    return reply({"logs": await jobs.log(await jobs.find(id))})


@router.websocket("/jobs/{id}/logs/tail")
async def follow_ray_job(socket: WebSocket, service: Anyone, jobs: CallersRayJobs, id: str) -> None:
    job = await jobs.find(id)
    await socket.accept()
    leaving = asyncio.ensure_future(socket.receive())  # the client sends nothing else
    try:
        with suppress(WebSocketDisconnect, NotFound):
            async for text in jobs.follow(job):
                if leaving.done():
                    return
                if not service.tokens.for_header(socket.headers["authorization"]):
                    await socket.close(
                        POLICY_VIOLATION, "the token has been revoked or has expired"
                    )
                    return
                if text:
                    await socket.send_text(text)
            await socket.close()
    finally:
        leaving.cancel()
