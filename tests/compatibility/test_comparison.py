"""The comparisons catch each kind of break, and let additions pass."""

import argparse
from collections import namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace
from typing import Annotated, Literal

import pytest
import typer
from pydantic import Field, create_model

from tests.compatibility import declared, observed
from tests.compatibility.interface import breaking_changes, fields_of_schema, fields_of_value
from tests.compatibility.stored import differences


def assert_caught(before, after, expected):
    """`expected` is part of the complaint, or None for a change that breaks nothing."""
    found = breaking_changes(before, after)
    if expected is None:
        assert found == []
    else:
        assert any(expected in line for line in found), found


def with_parameters(parameters):
    """A function with this parameter list."""
    names = {"Annotated": Annotated, "Literal": Literal, "Option": typer.Option}
    exec(f"def function({parameters}): pass", names | {"Argument": typer.Argument}, found := {})
    return found["function"]


def test_every_recorded_subject_item_and_trait_counts(recording):
    """Takes each line, and then each of its traits, out of the real recordings."""
    for file in (recording.folder / "interface").iterdir():
        interface = recording.interface(file.stem)
        assert interface, file
        assert breaking_changes(interface, interface) == []
        for subject, items in interface.items():
            assert breaking_changes({subject: items}, {}) == [f"{subject}: is gone"]
            for item, traits in items.items():
                line = {subject: {item: traits}}
                assert breaking_changes(line, {subject: {}}) == [f"{subject}: {item}: is gone"]
                for trait in traits:
                    rest = [other for other in traits if other != trait]
                    if not trait.startswith("is "):
                        # It offers or restricts, so either losing it or gaining it is a break.
                        less = {subject: {item: rest}}
                        assert breaking_changes(line, less) or breaking_changes(less, line), line
                    elif trait != "is null":
                        assert breaking_changes(line, {subject: {item: [*rest, "is other"]}}), line


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("name: str = ''", "", "--name: is gone"),
        ("a: Annotated[bool, Option('--all', '-a')] = False", "all: bool = False", "-a: is gone"),
        ("all: bool = False", "all: str = ''", "has lost 'takes no value'"),
        ("all: bool = False", "all: bool = True", "has lost 'default false'"),
        ("tag: str = ''", "tag: bool = False", "has lost 'takes a value'"),
        ("tag: list[str] = []", "tag: str = ''", "has lost 'repeats'"),
        ("ids: list[str]", "ids: str", "argument 1: has lost 'repeats'"),
        ("id: str", "", "argument 1: is gone"),
        ("id: Annotated[str, Argument()] = ''", "id: str", "has become required"),
        ("name: str = ''", "name: Annotated[str, Option()]", "has become required"),
        ("", "name: Annotated[str, Option()]", "--name: is new and required"),
        ("id: str", "id: str, other: str", "argument 2: is new and required"),
        ("since: str = '30d'", "since: str = '7d'", "has lost 'default 30d'"),
        ("by: Literal['a', 'b'] = 'a'", "by: Literal['a', 'c'] = 'a'", "has lost 'choice b'"),
        ("n: Annotated[int, Option(min=0)] = 1", "n: Annotated[int, Option(min=1)] = 1", "bound"),
        ("n: int = 1", "n: Annotated[int, Option(max=9)] = 1", "bound"),
        ("n: Annotated[int, Option(max=9)] = 1", "n: Annotated[int, Option(max=10)] = 1", None),
        ("by: Literal['a', 'b'] = 'a'", "by: Literal['a', 'b', 'c'] = 'a'", None),
        ("id: str", "renamed: Annotated[str, Argument()] = '', new: bool = False", None),
        ("tag: str = ''", "tags: Annotated[list[str], Option('--tag', '-t')] = []", None),
    ],
)
def test_a_commands_parameters(before, after, expected):
    def describe(parameters):
        app = typer.Typer(add_completion=False)
        app.command()(with_parameters(parameters))
        return declared.describe_command(typer.main.get_command(app), "tool")

    assert_caught(describe(before), describe(after), expected)


def test_a_subcommand_that_goes():
    def describe(*names):
        app, group = typer.Typer(), typer.Typer()
        app.add_typer(group, name="token")
        for name in names:
            group.command(name)(with_parameters(""))
        return declared.describe_command(typer.main.get_command(app), "tool")

    assert_caught(describe("list", "revoke"), describe("list"), "tool token revoke: is gone")
    assert_caught(describe("list"), describe("list", "revoke"), None)


@pytest.mark.parametrize(
    ("flag", "options", "expected"),
    [
        ("--runs", {"default": 1000}, "--seeds: is gone"),
        ("--seeds", {"default": 10}, "has lost 'default 1000'"),
        ("--seeds", {"default": 1000, "required": True}, "has become required"),
        ("--seeds", {"default": 1000, "help": "reworded"}, None),
    ],
)
def test_the_simulators_flags(flag, options, expected):
    def describe(flag, **options):
        parser = argparse.ArgumentParser()
        parser.add_argument(flag, **options)
        return {"simulator": declared.describe_parser(parser)}

    assert_caught(describe("--seeds", default=1000), describe(flag, **options), expected)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ("self, id", "timeout: is gone"),
        ("self, job, timeout=None", "id: is gone"),
        ("self, id, timeout", "timeout: has become required"),
        ("self, id, timeout=60", "has lost 'default None'"),
        ("self, id, *, timeout=None", "has lost 'position 2'"),
        ("self, id, poll=1, timeout=None", "has lost 'position 2'"),
        ("self, id, /, timeout=None", "id: is gone"),
        ("self, id, timeout=None, *, poll", "poll: is new and required"),
        ("self, id=None, timeout=None, poll=1, **more", None),
    ],
)
def test_a_methods_signature(after, expected):
    def describe(parameters):
        client = type("Client", (), {"wait": with_parameters(parameters)})
        return declared.describe_module(SimpleNamespace(__all__=["Client"], Client=client))

    assert_caught(describe("self, id, timeout=None"), describe(after), expected)


def test_offered_names_and_exceptions():
    def describe(offered=("Error", "Bad"), bases=(ValueError,), exit_status=2):
        error = type("Error", (Exception,), {})
        bad = type("Bad", (error, *bases), {"exit_status": exit_status})
        return declared.describe_module(SimpleNamespace(__all__=offered, Error=error, Bad=bad))

    assert_caught(describe(), describe(offered=["Error"]), "Bad: is gone")
    assert_caught(describe(), describe(bases=()), "has lost 'subclass of ValueError'")
    assert_caught(describe(), describe(exit_status=1), "has lost 'exit status 2'")
    assert_caught(describe(), describe(bases=(ValueError, LookupError)), None)


def test_what_a_method_returns():
    def job(**fields):
        return {"job": observed.describe_object(make_dataclass("Job", fields)(**fields))}

    def chunks(fields, container=iter):
        chunk = namedtuple("Chunk", fields)(*fields.split())
        return {"logs": observed.describe_object(container([chunk]))}

    assert_caught(job(id="a", count=1), job(id="a"), ".count: is gone")
    assert_caught(job(id="a"), job(id=1), "is int, which it never was")
    assert_caught(job(id="a"), job(id="a", count=1), None)
    assert_caught(chunks("task data"), chunks("task data more"), "has lost 'unpacks to task data'")
    assert_caught(chunks("task data"), chunks("task data", list), "is list, which it never was")


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ({}, ".tasks: is gone"),
        ({"tasks": [{"code": 1}]}, ".tasks[].node: is gone"),
        ({"tasks": [{"code": "1", "node": None}]}, "is string, which it never was"),
        ({"tasks": [{"code": 1.5, "node": None}]}, "is number, which it never was"),
        ({"tasks": [{"code": None, "node": None}]}, "is null, which it never was"),
        ({"tasks": {"0": {"code": 1, "node": None}}}, "is object, which it never was"),
        ({"tasks": [{"code": 2, "node": "a", "new": 1}], "new": 1}, None),
    ],
)
def test_the_fields_of_a_reply(after, expected):
    def describe(reply):
        return {"reply": fields_of_value(reply, whole_numbers=True)}

    assert_caught(describe({"tasks": [{"code": 1, "node": None}]}), describe(after), expected)


TLS = create_model("Tls", cert=(str, ...))


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"cpu": (int, 1)}, {}, ".cpu: is gone"),
        ({"cpu": (int, 1)}, {"cpu": (int, ...)}, "has become required"),
        ({"cpu": (int, 1)}, {"cpu": (int, 2)}, "has lost 'default 1'"),
        ({"cpu": (int | str, 1)}, {"cpu": (int, 1)}, "has lost 'accepts string'"),
        ({"cpu": (int, Field(1, le=9))}, {"cpu": (int, Field(1, le=8))}, "tighter bound"),
        ({"by": (Literal["a", "b"], "a")}, {"by": (Literal["a"], "a")}, "has lost 'choice b'"),
        ({}, {"cpu": (int, ...)}, ".cpu: is new and required"),
        ({"tls": (create_model("Tls"), None)}, {"tls": (TLS, None)}, "cert: is new and required"),
        ({}, {"tls": (TLS | None, None)}, None),
        ({"cpu": (int, ...)}, {"cpu": (float | str, 1)}, None),
    ],
)
def test_the_keys_of_a_file_or_a_body(before, after, expected):
    def describe(fields):
        schema = create_model("File", **fields).model_json_schema()
        return {"file": fields_of_schema(schema, schema, is_input=True)}

    assert_caught(describe(before), describe(after), expected)


def test_routes_and_their_parameters():
    def describe(path="/jobs", method="get", name="all", required=False, replies="string"):
        parameter = {"in": "query", "name": name, "required": required, "schema": {}}
        reply = {"content": {"application/json": {"schema": {"type": replies}}}}
        operation = {"parameters": [parameter], "responses": {"200": reply}}
        return observed.describe_openapi({"paths": {path: {method: operation}}})

    assert_caught(describe(), describe(path="/tasks"), "GET /jobs: is gone")
    assert_caught(describe(), describe(method="post"), "GET /jobs: is gone")
    assert_caught(describe(), describe(name="finished"), "query all: is gone")
    assert_caught(describe(), describe(required=True), "query all: has become required")
    assert_caught(describe(), describe(replies=["string", "null"]), "is null, which it never was")
    assert_caught(describe(required=True), describe(), None)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ('# TYPE tasks gauge\ntasks{state="failed"} 1', "jobs: is gone"),
        ('# TYPE jobs untyped\njobs{state="failed"} 1', "has lost 'gauge'"),
        ('# TYPE jobs gauge\njobs{result="failed"} 1', "label state: is gone"),
        ('# TYPE jobs gauge\njobs{state="lost"} 1', "has lost 'value failed'"),
        ('# TYPE jobs gauge\njobs{state="failed",user="a"} 2', None),
    ],
)
def test_metrics(after, expected):
    before = observed.describe_metrics('# TYPE jobs gauge\njobs{state="failed"} 1')
    assert_caught(before, observed.describe_metrics(after), expected)


def test_a_queue_property_or_value_that_is_not_known():
    candidates = {"raykorn.packing": ["gpu", "unknown"], "raykorn.unknown": ["gpu"]}
    found = declared.describe_queue_properties(candidates)
    assert found == {"raykorn.packing": ["choice gpu"], "raykorn.unknown": []}


@pytest.mark.parametrize(
    ("change", "differs"),
    [
        ({"state": "pending"}, True),
        ({"runs": [[1, "a"]]}, True),
        ({"runs": [[1, "a"], [2, "a"]]}, True),
        ({"reason": ""}, True),
        ({"hours": 0.0011}, True),
        ({"used": {"cpu": 1}}, True),
        ({"counts": {}}, True),
        ({"reason": "other words", "new": 1}, False),
    ],
)
def test_a_stored_answer(change, differs):
    answer = {"state": "failed", "reason": "exit code 3", "runs": [[1, "a"], [2, "b"]]}
    answer |= {"hours": 0.001, "used": {}, "counts": {"failed": 1}}
    assert bool(differences(answer, answer | change)) == differs
