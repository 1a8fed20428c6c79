"""Finds what a recording of the installed Raykorn would leave out.

Only its internals can list its routes and its queue properties in full.
"""

import json
import re

from fastapi.routing import iter_route_contexts

from raykorn.cluster.api.routes import create_app
from raykorn.protocol.queues.properties import PROPERTIES
from tests.compatibility import declared, observed, observed_since_0_2, stored
from tests.compatibility.driver import run_in_process

RUN_BY_THE_RECORDER = ("raykorn up", "raykorn down", "raykorn chaos")
NEEDS_POSTGRESQL = ("raykorn journal move",)


def omissions(interface):
    """One line for each route, command, option or queue property that is left out."""
    properties = PROPERTIES.keys() - declared.QUEUE_PROPERTIES.keys()
    return [
        *(f"no step requests {route}" for route in _routes_left_out(interface)),
        *(f"no step runs {command} --json" for command in _commands_left_out(interface)),
        *(f"no OPTIONS table has {key}" for key in sorted(_options_left_out())),
        *(f"declared.QUEUE_PROPERTIES lacks {name}" for name in sorted(properties)),
    ]


def _routes_left_out(interface):
    asked = [subject.split()[:2] for subject in (*interface["replies"], "GET /v1/openapi.json")]
    for route in iter_route_contexts(create_app(None).routes):
        for method in route.methods or ():  # a WebSocket has none
            pattern = re.sub(r"\{.*?\}", "[^/?]+", route.path) + r"(\?.*)?"
            if not any(method == verb and re.fullmatch(pattern, path) for verb, path in asked):
                yield f"{method} {route.path}"


def _commands_left_out(interface):
    lines = [line for line in (*interface["outputs"], *stored.SIMULATIONS) if "--json" in line]
    for command, items in interface["commands"].items():
        is_run = any(line.startswith(f"{command} ") for line in lines)
        if "--json" in items and not (is_run or command in RUN_BY_THE_RECORDER + NEEDS_POSTGRESQL):
            yield command


def _options_left_out():
    used = {"command", "groups", *observed_since_0_2.OTHER_OPTIONS}
    used = used.union(*observed.OPTIONS.values(), *observed_since_0_2.OPTIONS.values())
    return json.loads(run_in_process("schema").stdout)["properties"].keys() - used
