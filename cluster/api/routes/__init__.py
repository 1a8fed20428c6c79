"""The routes that docs/api.md lists."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from raykorn.actors.store.database import JournalError
from raykorn.cluster import web
from raykorn.cluster.api.replies import failure
from raykorn.cluster.api.routes import (
    admin_log,
    cluster,
    controls,
    events,
    jobs,
    logs,
    nodes,
    ray_jobs,
    sessions,
    tokens,
    yunikorn,
)
from raykorn.cluster.api.service import Service
from raykorn.protocol.errors import (
    BadInput,
    Forbidden,
    KeyReused,
    NotFound,
    RaykornError,
    StillStarting,
)
from raykorn.protocol.failover import ROLE_HEADER, Role

_STATUSES = {NotFound: 404, Forbidden: 403, KeyReused: 409, BadInput: 400}


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    for own in (jobs, logs, controls, sessions, cluster, nodes, tokens, admin_log):
        app.include_router(own.router)
    for other in (yunikorn, events, ray_jobs, web):
        app.include_router(other.router, include_in_schema=False)
    for kind in (RaykornError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
    return app


async def _explain(request: Request, error: Exception) -> Response:
    match error:
        case RaykornError():
            status = next((s for kind, s in _STATUSES.items() if isinstance(error, kind)), 503)
            text = str(error)
        case RequestValidationError():
            status, text = 400, "\n".join(f"{e['loc'][-1]}: {e['msg']}" for e in error.errors())
        case HTTPException():
            status, text = error.status_code, error.detail
        case ClientDisconnect():
            status, text = 400, "the body was cut short"
        case _:
            status, text = 500, "the scheduler has a fault; see its api.log"
    response = failure(request.scope["path"], status, text)
    response.headers.update(getattr(error, "headers", None) or {})
    if isinstance(error, JournalError):
        response.headers[ROLE_HEADER] = Role.WITHOUT_JOURNAL
    if isinstance(error, StillStarting):
        response.headers["Retry-After"] = "1"
    return response
