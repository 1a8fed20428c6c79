"""FastAPI dependencies for the routes. All are async, or FastAPI would call them on a thread."""

from typing import Annotated

from fastapi import Depends, Query
from starlette.requests import HTTPConnection

from raykorn.cluster.api.controls import Controls
from raykorn.cluster.api.jobs import Jobs
from raykorn.cluster.api.service import Service
from raykorn.cluster.api.task_logs import TaskLogs
from raykorn.cluster.api.tokens import require_admin

PAGE = 1000


async def _service(request: HTTPConnection) -> Service:
    service: Service = request.app.state.service
    return service


async def _as_admin(request: HTTPConnection) -> Service:
    require_admin(request.user)
    return await _service(request)


async def _jobs(request: HTTPConnection) -> Jobs:
    return Jobs(await _service(request), request.user)


async def _controls(request: HTTPConnection) -> Controls:
    return Controls(await _service(request), await _jobs(request))


async def _logs(request: HTTPConnection) -> TaskLogs:
    return TaskLogs(await _service(request), await _jobs(request))


Anyone = Annotated[Service, Depends(_service)]
Admin = Annotated[Service, Depends(_as_admin)]
CallersJobs = Annotated[Jobs, Depends(_jobs)]
CallersControls = Annotated[Controls, Depends(_controls)]
CallersLogs = Annotated[TaskLogs, Depends(_logs)]

Count = Annotated[int, Query(ge=0, le=2**60)]
PageSize = Annotated[int, Query(ge=0, le=PAGE)]
QueryText = Annotated[str, Query(max_length=4096)]
