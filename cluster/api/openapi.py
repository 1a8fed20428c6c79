"""Describes our own routes, whose bodies are pydantic's models and whose replies are msgspec's."""

from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from raykorn.protocol.jobfile import published
from raykorn.protocol.schema import Model

REFERENCE = "#/components/schemas/"

_schemas: dict[str, Any] = {}


class Problem(msgspec.Struct):
    error: str


def documented(
    returns: Any, body_model: type[Model] | None = None, status: int = 200, needs_body: bool = True
) -> dict[str, Any]:
    """The keyword arguments of a route."""
    replies = {status: _reply("Success", returns), "default": _reply("Failure", Problem)}
    options: dict[str, Any] = {"status_code": status, "responses": replies}
    if body_model:
        schema = published(body_model.model_json_schema(ref_template=REFERENCE + "{model}"))
        _schemas.update(schema.pop("$defs", {}))
        body = {"required": needs_body, "content": {"application/json": {"schema": schema}}}
        options["openapi_extra"] = {"requestBody": body}
    return options


def describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title="Raykorn", version=version("raykorn"), routes=app.routes)
    bearer = {"bearer": {"type": "http", "scheme": "bearer"}}
    return document | {
        "components": {"schemas": _schemas, "securitySchemes": bearer},
        "security": [{"bearer": []}],
    }


def _reply(description: str, kind: Any) -> dict[str, Any]:
    if kind is bytes:
        return {"description": description, "content": {"application/octet-stream": {}}}
    (schema,), parts = msgspec.json.schema_components([kind], ref_template=REFERENCE + "{name}")
    _schemas.update(parts)
    return {"description": description, "content": {"application/json": {"schema": schema}}}
