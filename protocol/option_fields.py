"""Turns the definitions of a job's options into the fields of a pydantic model."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, create_model
from typing_extensions import assert_never

from raykorn.protocol import option_types as types
from raykorn.protocol import schema
from raykorn.protocol.units import parse_amount

M = TypeVar("M", bound=schema.Model)


def with_options(options: Mapping[str, types.Option]) -> Callable[[type[M]], type[M]]:
    """A class decorator that gives a model a field for each of these options.

    The class itself annotates only the options that its methods read, for the type checker.
    """

    def add_fields(model: type[M]) -> type[M]:
        fields: dict[str, Any] = {name: _field(option) for name, option in options.items()}
        return create_model(
            model.__name__,
            __base__=model,
            __doc__=model.__doc__,
            __module__=model.__module__,
            **fields,
        )

    return add_fields


def _field(option: types.Option) -> tuple[Any, Any]:
    annotation, limits = _annotation_and_limits(option.type)
    if option.default is None:
        annotation = annotation | None
    annotation = Annotated[annotation, Field(**limits)]
    if option.check:
        annotation = Annotated[annotation, AfterValidator(partial(_run_check, option.check))]
    return annotation, Field(option.default, description=option.description or option.help)


def _annotation_and_limits(value_type: types.ValueType) -> tuple[Any, dict[str, Any]]:
    """The limits are keyword arguments of pydantic's `Field`."""
    match value_type:
        case types.Switch():
            return bool, {}
        case types.Integer(at_least, at_most, below):
            return int, {"ge": at_least, "le": at_most, "lt": below}
        case types.Text():
            return _text(value_type), {}
        case types.Folder():
            return schema.Text, {}
        case types.Duration(allow_zero):
            return schema.Seconds, {} if allow_zero else {"gt": 0}
        case types.Quantity(resource, at_most):
            parse = BeforeValidator(partial(parse_amount, resource))
            return Annotated[int, parse, schema.TEXT_OR_NUMBER], {"le": at_most}
        case types.Arguments():
            arguments = _generic(list, _text(types.Text()))
            return Annotated[arguments, BeforeValidator(_refuse_command_line)], {}
        case types.ListOf(item, max_length):
            return _generic(list, _text(item)), {"max_length": max_length}
        case types.MapOf(key, value, max_length):
            return _generic(dict, _text(key), _text(value)), {"max_length": max_length}
    assert_never(value_type)


def _text(text: types.Text) -> Any:
    annotation: Any = Annotated[
        str, Field(max_length=text.max_length), AfterValidator(schema.check_text), schema.ANY_SCALAR
    ]
    return Annotated[annotation, AfterValidator(text.parse)] if text.parse else annotation


def _generic(container: Any, *parameters: Any) -> Any:
    """`container[parameters]`, which a type checker refuses for types made at run time."""
    return container[parameters]


def _refuse_command_line(command: object) -> object:
    if isinstance(command, str):
        raise ValueError("must be a list, such as [python, train.py] or [sh, -c, '...']")
    return command


def _run_check(check: Callable[[Any], None], value: object) -> object:
    if value is not None:
        check(value)
    return value
