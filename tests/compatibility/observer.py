"""Reduces real replies, outputs and results to their shape."""

import json
from collections.abc import Iterator

from tests.compatibility.interface import fields_of_value

HEADERS = ("Link", "Total-Count", "Log-Offset", "WWW-Authenticate")


class Observer:
    """Makes requests and runs commands, and keeps the shape of what comes back."""

    def __init__(self, raykorn):
        self.raykorn = raykorn
        self.names = {"partition": "default", "queue": "root.ml", "node": "a"}
        self.replies = {}
        self.commands = {}

    def request(self, method, path, body=None, token=None, headers=None, note=""):
        reply = self.raykorn.request(method, path.format(**self.names), body, token, headers)
        content_type = reply.headers.get_content_type()
        traits = [f"status {reply.status}", content_type]
        items = {"reply": traits + [f"header {name}" for name in HEADERS if name in reply.headers]}
        value = reply.body
        if content_type == "application/json" and method != "HEAD":
            value = json.loads(reply.body)
            items |= _steady_fields(value, whole_numbers=path.startswith(("/ws/", "/debug/")))
        self.replies[f"{method} {path} {note}".strip()] = items
        return value

    def run(self, line):
        done = self.raykorn.run_in_process(*line.format(**self.names).split())
        items = {"exit": [f"status {done.returncode}"]}
        value = done.stdout
        if "--json" in line and done.stdout:
            value = json.loads(done.stdout)
            items |= _steady_fields(value)
        self.commands[f"raykorn {line}"] = items
        return value


def _steady_fields(value, whole_numbers=False):
    """Without the keys that depend on the date, or on the moments at which samples were taken."""
    fields = fields_of_value(value, whole_numbers)
    is_history = "[].time" in fields
    varying = ("[].used.", "[].capacity.") if is_history else "[].hours."
    return {path: types for path, types in fields.items() if not path.startswith(varying)}


def describe_object(value):
    """The attributes of a result, at any depth. The names of its classes are internal."""
    items = {}

    def visit(value, path):
        kinds = (bool, int, float, str, bytes, list, tuple, dict, Iterator, type(None))
        kind = next((kind for kind in kinds if isinstance(value, kind)), object)
        traits = items.setdefault(path or ".", set())
        traits.add("is null" if value is None else f"is {kind.__name__}")
        if names := getattr(value, "_fields", None):  # a program may unpack a named tuple
            traits.add(f"unpacks to {' '.join(names)}")
        elif kind is object:
            names = [name for name in dir(value) if not name.startswith("_")]
        elif kind in (list, tuple, Iterator):
            for inner in value:
                visit(inner, f"{path}[]")
        for name in names or ():
            if not callable(inner := getattr(value, name)):
                visit(inner, f"{path}.{name}")

    visit(value, "")
    return {path: sorted(traits) for path, traits in items.items()}
