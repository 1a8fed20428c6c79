"""The terms in which `options.py` defines a job's options.

They are plain data, so that the command line can read them without importing pydantic.
`option_fields.py` turns them into validation, and `cluster/cli/job_flags.py` into flags.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct


class Switch(Struct, frozen=True):
    """True or false. Its flag takes no value."""

    can_be_negated: bool = False  # it also has a `--no-` flag, since its default may be true


class Integer(Struct, frozen=True):
    """A whole number, within the bounds that are given."""

    at_least: int | None = None
    at_most: int | None = None
    below: int | None = None


class Text(Struct, frozen=True):
    """Text. A number will do, since YAML and JSON often leave out the quotes."""

    max_length: int | None = None
    parse: Callable[[str], str] | None = None  # returns the text to keep, or raises ValueError


class Folder(Struct, frozen=True):
    """The path of a folder."""


class Duration(Struct, frozen=True):
    """A time such as `90s` or `1h30m`, kept as seconds."""

    allow_zero: bool = True


class Quantity(Struct, frozen=True):
    """An amount such as `500m` or `4Gi`, kept in the units of `resources.py`."""

    resource: str
    at_most: int


class Arguments(Struct, frozen=True):
    """A program and its arguments, as a list."""


class ListOf(Struct, frozen=True):
    """A list. Its flag is repeated, once for each item."""

    item: Text
    max_length: int | None = None


class MapOf(Struct, frozen=True):
    """A mapping. Its flag is repeated, once for each `NAME=VALUE`."""

    key: Text
    value: Text
    max_length: int | None = None


ValueType = Switch | Integer | Text | Folder | Duration | Quantity | Arguments | ListOf | MapOf


class Option(Struct, frozen=True):
    """Everything about one option but its name, which is its key in `JobOptions`."""

    type: ValueType
    default: object  # as it is after validation; None means "not set"
    help: str  # for `--help`
    metavar: str | None = None  # what `--help` calls the flag's value
    description: str = ""  # for the JSON schema, if `help` would not make sense in a job file
    flag: str = ""  # only if it is not the option's name, with `--` before it and `-` for `_`
    panel: str = "Job"  # the heading under which `--help` lists it
    check: Callable[[Any], None] | None = None  # raises ValueError for a parsed value that is wrong
    per_group: bool = False  # each entry of a job file's `groups` may set its own
    for_executor: bool = True  # it makes sense for a job that runs one Python call
