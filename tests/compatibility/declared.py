"""The part of the interface that can be examined without a cluster."""

import argparse
import enum
import inspect
import json
import os
import runpy
import tempfile
import typing
from pathlib import Path
from unittest import mock

import typer.core

import raykorn.cluster

# The keys of these two files have no published schema, so their models stand in for one.
from raykorn.protocol.launch import LaunchConfig
from raykorn.protocol.queues.schema import QueuesFile
from tests.compatibility.driver import run_in_process
from tests.compatibility.interface import REQUIRED, default, fields_of_schema

SWITCH = ["enabled", "disabled"]
QUEUE_PROPERTIES = {
    "application.sort.policy": ["fifo", "fair", "stateaware"],
    "application.sort.priority": SWITCH,
    "application.unschedasks.backoff": ["10"],
    "application.unschedasks.backoff.delay": ["30s"],
    "priority.policy": ["default", "fence"],
    "priority.offset": ["-5", "+5"],
    "preemption.policy": ["default", "fence", "disabled"],
    "preemption.delay": ["500ms", "1h30m"],
    "quota.preemption.delay": ["0", "1h30m"],
    "raykorn.reservation": ["node", "backfill", "strict"],
    "raykorn.order": ["default", "smallest-first"],
    "raykorn.order.age": ["90", "7d"],
    "raykorn.runtime": ["limit", "learned"],
    "raykorn.fairshare.halflife": ["0", "24h", "7d"],
    "raykorn.preemption.priority": SWITCH,
    "raykorn.preemption.gangs": SWITCH,
    "raykorn.preemption.minruntime": ["0", "5m"],
    "raykorn.packing": ["default", "gpu"],
    "raykorn.priority.max": ["none", "-5", "10"],
    "raykorn.timelimit.default": ["none", "1h30m"],
    "raykorn.timelimit.max": ["none", "7d"],
    "raykorn.ray": SWITCH,
    "raykorn.budget.gpu": ["0", "500h"],
    "raykorn.budget.cpu": ["0", "500h"],
    "raykorn.budget.period": ["month", "7d"],
}


def declared_interface():
    """By the name of the file that records it."""
    commands = describe_command(root_command(), "raykorn")
    commands["python -m raykorn.cluster.simulator"] = describe_parser(simulator_parser())
    files = {"job file": json.loads(run_in_process("schema").stdout)}
    files["ray-config.yaml"] = LaunchConfig.model_json_schema()
    files["queues.yaml"] = QueuesFile.model_json_schema()
    keys = {name: fields_of_schema(schema, schema, is_input=True) for name, schema in files.items()}
    return {
        "commands": commands,
        "files": keys | {"queue properties": describe_queue_properties(QUEUE_PROPERTIES)},
        "python": describe_module(raykorn.cluster),
    }


# Commands


class Intercepted(BaseException):
    """Carries a program's parser out of the program, before it parses anything."""


def _intercept(parser, *_, **__):
    raise Intercepted(parser)


def _parser_of(program, owner, method):
    try:
        with mock.patch.object(owner, method, _intercept):
            program()
    except Intercepted as intercepted:
        return intercepted.args[0]
    raise AssertionError(f"the program never called {owner.__name__}.{method}")


def root_command():
    return _parser_of(lambda: run_in_process("--help"), typer.core.TyperGroup, "main")


def simulator_parser():
    def program():
        runpy.run_module("raykorn.cluster.simulator", run_name="__main__")

    return _parser_of(program, argparse.ArgumentParser, "parse_known_args")


def describe_command(command, name, parent=None):
    """A command and all its subcommands."""
    context = typer.Context(command, parent, **command.context_settings)
    is_group = hasattr(command, "list_commands")
    items = {"help": sorted(command.get_help_option_names(context))}
    if is_group:
        if command.invoke_without_command:
            items["subcommand"] = ["may be left out"]
    elif context.allow_interspersed_args:
        items["options"] = ["may follow arguments"]
    else:
        items["options"] = ["end at the first argument"]

    position = 0
    for parameter in command.params:
        traits = _describe_parameter(parameter)
        if parameter.param_type_name == "argument":
            position += 1
            items[f"argument {position}"] = traits
        else:
            items |= _spellings(parameter.opts, traits) | _spellings(parameter.secondary_opts, [])

    subjects = {name: items}
    for child in command.list_commands(context) if is_group else ():
        subjects |= describe_command(
            command.get_command(context, child), f"{name} {child}", context
        )
    return subjects


def _spellings(flags, traits):
    return {
        flag: [*traits, *(f"same as {other}" for other in flags if other != flag)] for flag in flags
    }


def _describe_parameter(parameter):
    if getattr(parameter, "is_flag", False):
        return ["takes no value", default(bool(parameter.default))]
    traits = ["takes a value"]
    if parameter.multiple or parameter.nargs == -1:
        traits.append("repeats")
    if parameter.required:
        traits.append(REQUIRED)
    if parameter.default not in (None, "", (), []):
        traits.append(default(getattr(parameter.default, "value", parameter.default)))
    traits += [f"choice {choice}" for choice in _choices(parameter.type_descriptor.annotation)]
    for name, bound in (("minimum", parameter.min), ("maximum", parameter.max)):
        if bound is not None:
            traits.append(f"{name} {bound}")
    return traits


def _choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    if isinstance(annotation, enum.EnumMeta):
        return [member.value for member in annotation]
    return [choice for inner in typing.get_args(annotation) for choice in _choices(inner)]


def describe_parser(parser):
    items = {}
    for position, action in enumerate(parser._actions):
        traits = ["takes no value" if action.nargs == 0 else "takes a value"]
        if action.required:
            traits.append(REQUIRED)
        if action.default == os.cpu_count():
            traits.append(default("one for each CPU"))
        elif action.default not in (None, argparse.SUPPRESS):
            traits.append(default(action.default))
        traits += [f"choice {choice}" for choice in action.choices or ()]
        items |= _spellings(action.option_strings or [f"argument {position}"], traits)
    return items


# Files


def describe_queue_properties(candidates):
    """Which of these values `config check` takes without a warning that it will ignore them."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "queues.yaml")

        def is_accepted(name, value):
            leaf = {"name": "leaf", "submitacl": "*", "properties": {name: value}}
            root = {"name": "root", "queues": [leaf]}
            file.write_text(json.dumps({"partitions": [{"name": "default", "queues": [root]}]}))
            result = json.loads(run_in_process("config", "check", "--json", file).stdout)
            return result["valid"] and not result["warnings"]

        return {
            name: [f"choice {value}" for value in values if is_accepted(name, value)]
            for name, values in candidates.items()
        }


# Python


def describe_module(module):
    offered = {name: getattr(module, name) for name in module.__all__}
    subjects = {"__all__": {}}
    for name, value in offered.items():
        traits = []
        if inspect.isclass(value):
            bases = [base.__name__ for base in value.__mro__[1:] if _is_public(base, offered)]
            traits = [f"subclass of {base}" for base in bases]
        if hasattr(value, "exit_status"):
            traits.append(f"exit status {value.exit_status}")
        subjects["__all__"][name] = traits
        if inspect.isfunction(value):
            subjects[f"{name}()"] = describe_signature(value)
        elif inspect.isclass(value) and not issubclass(value, BaseException):
            subjects[f"{name}()"] = describe_signature(value)
            subjects |= describe_methods(value, name)
    return subjects


def _is_public(base, offered):
    return base in offered.values() or (base.__module__ == "builtins" and base is not object)


def describe_methods(kind, name):
    methods = [method for method in dir(kind) if not method.startswith("_")]
    subjects = {
        f"{name}.{method}()": describe_signature(getattr(kind, method), skip_self=True)
        for method in methods
        if inspect.isfunction(getattr(kind, method))
    }
    if hasattr(kind, "__enter__") and hasattr(kind, "__exit__"):
        subjects[f"with {name}"] = {}
    return subjects


def describe_signature(function, skip_self=False):
    """`**options` is left out, since only real calls can show which keywords it takes."""
    parameters = list(inspect.signature(function).parameters.values())
    items = {}
    for position, parameter in enumerate(parameters[1:] if skip_self else parameters, start=1):
        if parameter.kind is parameter.VAR_POSITIONAL:
            items["*args"] = [f"position {position}"]
        elif parameter.kind is not parameter.VAR_KEYWORD:
            has_default = parameter.default is not parameter.empty
            traits = [default(repr(parameter.default)) if has_default else REQUIRED]
            if parameter.kind is parameter.POSITIONAL_ONLY:
                items[f"argument {position}"] = traits
            elif parameter.kind is parameter.KEYWORD_ONLY:
                items[parameter.name] = traits
            else:
                items[parameter.name] = [f"position {position}", *traits]
    return items
