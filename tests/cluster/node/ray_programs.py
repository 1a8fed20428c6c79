"""Writes Ray programs, and runs them with `--ray`."""

import json
import sys
import textwrap

PRELUDE = """
import json, os, time, ray
from ray.util import get_current_placement_group, placement_group, placement_group_table
from ray.util.scheduling_strategies import *

def where():
    group = get_current_placement_group()
    return group and placement_group_table(group)["name"]

def inside(group, index=-1, capture=None, **options):
    strategy = PlacementGroupSchedulingStrategy(group, index, capture)
    return {"scheduling_strategy": strategy, **options}

def error_of(function):
    try:
        function()
    except Exception as error:
        return getattr(error, "cause", None) or error

@ray.remote
def task(function=where):
    return function()

@ray.remote
class Actor:
    def run(self, function=where):
        return function()
"""


def program(cluster, text, python=sys.executable):
    """Write a Ray program, and return the arguments that run it."""
    path = cluster.folder / "program.py"
    path.write_text(PRELUDE + textwrap.dedent(text))
    return "--ray", "--", python, path


def answer(cluster, *arguments):
    """Run a program, and return the JSON that it prints after an equals sign."""
    lines = cluster.run("run", *arguments).stdout.splitlines()
    return json.loads(next(line for line in lines if line.startswith("= "))[2:])
