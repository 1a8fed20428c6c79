"""Validates a document against a pydantic model, and describes each problem plainly."""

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
from raykorn.protocol.resources import MEMORY
from raykorn.protocol.units import parse_amount, parse_duration
from raykorn.protocol.yamlfile import Document, Place

MAX_PROBLEMS_SHOWN = 100


# The base of every file's and request's model. It has no docstring, which schemas would publish.
class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        """A key with no value counts as absent. An unknown key is kept, so that it is reported."""
        if not isinstance(data, dict):
            return {} if data is None else data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}


def check_text(text: str) -> str:
    """Refuse text that could not be passed to a process, or stored."""
    if "\0" in text:
        raise ValueError("must not contain a NUL character")
    text.encode()  # refuses the lone surrogates that JSON can carry
    return text


# What a published schema allows for a value that we read as text.
TEXT_OR_NUMBER = WithJsonSchema({"type": ["string", "number"]})
ANY_SCALAR = WithJsonSchema({"type": ["string", "number", "boolean"]})

Text = Annotated[str, AfterValidator(check_text)]
Seconds = Annotated[float, BeforeValidator(parse_duration), TEXT_OR_NUMBER]
Bytes = Annotated[int, BeforeValidator(lambda value: parse_amount(MEMORY, value)), TEXT_OR_NUMBER]

M = TypeVar("M", bound=Model)


def dotted(place: Place) -> str:
    """For example `groups[0].cpu`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in place)
    return "".join(steps).removeprefix(".")


class Report:
    """Collects every problem of one document, so that a user fixes them in one go."""

    def __init__(self, document: Document, label: Callable[[Place], str] = dotted) -> None:
        self.document = document
        self._label = label  # how a message names a place in the document
        self._errors: dict[Place, list[str]] = {}
        self._warnings: dict[Place, list[str]] = {}
        self._invalid: set[Place] = set()  # the places whose values the model refused

    def error(self, place: Place, cause: str) -> None:
        if place not in self._invalid:  # a further error there would only follow from the first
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
                self._invalid.add(place)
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
            prefix = f"{self.document.source}:{self.document.line(place)}"
            if label := self._label(place):
                prefix += f": {label}"
            lines += [f"{prefix}: {cause}" for cause in found[place][:MAX_PROBLEMS_SHOWN]]
        if len(places) > MAX_PROBLEMS_SHOWN:
            lines.append(f"{self.document.source}: and {len(places) - MAX_PROBLEMS_SHOWN} more")
        return lines


def problems(failure: ValidationError, model: type[Model]) -> list[tuple[Place, str]]:
    """Each of pydantic's errors as a place and a plain cause."""
    known_keys = _known_keys(model)
    found = []
    for number, error in enumerate(failure.errors(include_url=False)):
        place = tuple(step for step in error["loc"] if step != "[key]")
        # Finding a similar key is slow, so it is skipped for errors that will not be shown.
        found.append((place, _cause(error, known_keys if number < MAX_PROBLEMS_SHOWN else ())))
    return found


def suggest(word: str, choices: Iterable[str]) -> str:
    """`; did you mean x?`, or nothing."""
    close = difflib.get_close_matches(word[:80].lower(), list(choices), n=1, cutoff=0.75)
    return f"; did you mean {close[0]}?" if close else ""


def _cause(error: Mapping[str, Any], known_keys: Iterable[str]) -> str:
    kind, given = error["type"], error["input"]
    if kind == "extra_forbidden":
        key = str(error["loc"][-1])
        return "unknown key" + ("" if key in known_keys else suggest(key, known_keys))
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


def _known_keys(model: type[Model]) -> set[str]:
    schema = model.model_json_schema()
    parts = [schema, *schema.get("$defs", {}).values()]
    return {key for part in parts for key in part.get("properties", ())}


def _discard(data: Any, place: Place) -> None:
    """Remove the value at this place, if it is in a mapping."""
    with suppress(LookupError, TypeError):
        for step in place[:-1]:
            data = data[step]
        if isinstance(data, dict):
            del data[place[-1]]
