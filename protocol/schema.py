"""Validates a document against a pydantic model, and words the problems for people."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.resources import CPU, GPU, MEMORY
from raykorn.protocol.units import parse_amount, parse_duration
from raykorn.protocol.yamlfile import Document, Place

MAX_PROBLEMS_SHOWN = 100


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data is None else data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}


def _passable(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not contain a NUL character")
    text.encode()  # refuses the lone surrogates that JSON can carry
    return text


_TYPED = WithJsonSchema({"type": ["string", "number"]})

Text = Annotated[str, AfterValidator(_passable)]
Scalar = Annotated[Text, WithJsonSchema({"type": ["string", "number", "boolean"]})]
Seconds = Annotated[float, BeforeValidator(parse_duration), _TYPED]
Cpus = Annotated[int, BeforeValidator(lambda value: parse_amount(CPU, value)), _TYPED]
Gpus = Annotated[int, BeforeValidator(lambda value: parse_amount(GPU, value)), _TYPED]
Bytes = Annotated[int, BeforeValidator(lambda value: parse_amount(MEMORY, value)), _TYPED]

M = TypeVar("M", bound=Model)


def dotted(place: Place) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in place)
    return "".join(steps).removeprefix(".")


class Report:
    """Collects every problem of one document, so that a user fixes them in one go."""

    def __init__(self, document: Document, label: Callable[[Place], str] = dotted) -> None:
        self.document = document
        self._label = label
        self._errors: dict[Place, list[str]] = {}
        self._warnings: dict[Place, list[str]] = {}
        self._unreadable: set[Place] = set()

    def error(self, place: Place, cause: str) -> None:
        if place not in self._unreadable:  # what follows from a first error is noise
            self._errors.setdefault(place, []).append(cause)

    def warn(self, place: Place, cause: str) -> None:
        self._warnings.setdefault(place, []).append(cause)

    def validate(self, model: type[M]) -> M:
        """The model without the values that it refuses, so that later checks still run."""
        data = self.document.data
        try:
            return model.model_validate(data)
        except ValidationError as failure:
            for place, cause in problems(failure, model):
                self.error(place, cause)
                self._unreadable.add(place)
                _discard(data, place)
        with suppress(ValidationError):
            return model.model_validate(data)
        raise self._failure()

    def conclude(self) -> list[str]:
        """Raise the errors, or return the warnings."""
        if self._errors:
            raise self._failure()
        return self._lines(self._warnings)

    def _failure(self) -> BadInput:
        return BadInput("\n".join(self._lines(self._errors)))

    def _lines(self, found: dict[Place, list[str]]) -> list[str]:
        places = sorted(found, key=self.document.line)
        lines = []
        for place in places[:MAX_PROBLEMS_SHOWN]:
            where = filter(
                None, [f"{self.document.source}:{self.document.line(place)}", self._label(place)]
            )
            prefix = ": ".join(where)
            lines += [f"{prefix}: {cause}" for cause in found[place][:MAX_PROBLEMS_SHOWN]]
        if len(places) > MAX_PROBLEMS_SHOWN:
            lines.append(f"{self.document.source}: and {len(places) - MAX_PROBLEMS_SHOWN} more")
        return lines


def problems(failure: ValidationError, model: type[Model]) -> list[tuple[Place, str]]:
    """Each of pydantic's errors as a place and a plain cause."""
    known = _keys(model)
    found = []
    for number, error in enumerate(failure.errors(include_url=False)):
        place = tuple(step for step in error["loc"] if step != "[key]")
        found.append((place, _cause(error, known if number < MAX_PROBLEMS_SHOWN else ())))
    return found


def suggest(word: str, choices: Iterable[str]) -> str:
    """`; did you mean x?`, or nothing."""
    close = difflib.get_close_matches(word[:80].lower(), list(choices), n=1, cutoff=0.75)
    return f"; did you mean {close[0]}?" if close else ""


def _cause(error: Mapping[str, Any], known: Iterable[str]) -> str:
    kind, given = error["type"], error["input"]
    if kind == "extra_forbidden":
        key = str(error["loc"][-1])
        return "unknown key" + ("" if key in known else suggest(key, known))
    if kind == "missing":
        return "is required"
    if kind == "string_pattern_mismatch":
        return f"{quote(given)} does not match {error['ctx']['pattern']}"
    if kind == "value_error":
        return str(error["ctx"]["error"])
    expected = {
        "model_type": "must be a mapping of keys to values",
        "dict_type": "must be a mapping of keys to values",
        "list_type": "must be a list",
        "string_type": "must be text",
        "int_parsing": "must be a whole number",
        "bool_parsing": "must be true or false",
    }.get(kind) or error["msg"].replace("Input should", "must").replace("should", "must")
    return f"{expected}, not {quote(given)}" if isinstance(given, str | int | float) else expected


def _keys(model: type[Model]) -> set[str]:
    schema = model.model_json_schema()
    parts = [schema, *schema.get("$defs", {}).values()]
    return {key for part in parts for key in part.get("properties", ())}


def _discard(data: Any, place: Place) -> None:
    with suppress(LookupError, TypeError):
        for step in place[:-1]:
            data = data[step]
        if isinstance(data, dict):
            del data[place[-1]]
