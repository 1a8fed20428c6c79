"""A queues.yaml as YuniKorn's API gives it in JSON, where keys are spelt as its Go fields are."""

from typing import Any

from pydantic import BaseModel

from raykorn.protocol.queues.schema import QueuesFile

_FIELDS = (
    *("AdminACL", "ChildTemplate", "MaxApplications", "MaxResources", "NodeSortPolicy"),
    *("PlacementRules", "QuotaPreemptionEnabled", "ResourceWeights", "SubmitACL"),
    "UserGroupResolver",
)
_SPELLINGS = {field.lower(): field for field in _FIELDS}


def as_yunikorn_json(data: Any) -> dict[str, Any]:
    return dict(_convert(QueuesFile.model_validate(data)))


def _convert(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_convert, value))
    if not isinstance(value, BaseModel):
        return value
    given = (name for name in type(value).model_fields if name in value.model_fields_set)
    return {_SPELLINGS.get(name, name.title()): _convert(getattr(value, name)) for name in given}
