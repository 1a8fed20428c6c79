"""The form in which an interface is recorded, and the rules for what may change in it.

An interface has subjects, such as a command, a route or a method. A subject has items, such as
flags, parameters and fields, and an item has traits, which are short phrases:

    raykorn logs:
      --attempt: [takes a value, minimum 1]
    GET /v1/status:
      .actors[].pid: [is integer, is null]

Subjects, items and traits may be added, and none may go. Three kinds of trait are restrictions, for
which the opposite holds: `required`, bounds such as `minimum 1`, and the types of an output, which
begin with `is`.
"""

import json
import re

import yaml

REQUIRED = "required"
LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
ROOT = "."  # the path of a whole JSON value


def dumps(interface):
    """YAML with one line for each item."""
    return yaml.safe_dump(interface, default_flow_style=None, sort_keys=False, width=1000)


def breaking_changes(recorded, current):
    """One line for each change that could break a program written against `recorded`."""
    found = []
    for subject, old_items in recorded.items():
        if subject not in current:
            found.append(f"{subject}: is gone")
            continue
        new_items = current[subject]
        for item, old_traits in old_items.items():
            changes = _changes(old_traits, new_items[item]) if item in new_items else ["is gone"]
            found += [f"{subject}: {item}: {change}" for change in changes]
        for item, new_traits in new_items.items():
            if item not in old_items and REQUIRED in new_traits and _is_reached(item, old_items):
                found.append(f"{subject}: {item}: is new and required")
    return found


def _is_reached(item, old_items):
    """A required key inside a new, optional object does not concern an old program."""
    parent = item.rpartition(".")[0]
    return not parent or parent in old_items


def _changes(old, new):
    if "accepts number" in new:
        new = [*new, "accepts integer"]
    changes = [f"has lost '{trait}'" for trait in old if not _restricts(trait) and trait not in new]
    if REQUIRED in new and REQUIRED not in old:
        changes.append("has become required")

    old_bounds = _bounds(old)
    for name, bound in _bounds(new).items():
        loosest = min if name in LOWER_BOUNDS else max
        if name not in old_bounds or loosest(bound, old_bounds[name]) != bound:
            changes.append(f"has the tighter bound '{name} {bound}'")

    old_types = _types(old)
    if "is number" in old_types:
        old_types.add("is integer")
    if old_types - {"is null"}:  # a value that was only ever null says nothing about its type
        new_types = _types(new) or {"is of any type"}
        changes += [f"{kind}, which it never was" for kind in sorted(new_types - old_types)]
    return changes


def _restricts(trait):
    return trait == REQUIRED or trait.split()[0] in ("is", *LOWER_BOUNDS, *UPPER_BOUNDS)


def _bounds(traits):
    pairs = (trait.partition(" ") for trait in traits)
    return {name: json.loads(n) for name, _, n in pairs if name in LOWER_BOUNDS + UPPER_BOUNDS}


def _types(traits):
    return {trait for trait in traits if trait.startswith("is ")}


def default(value):
    return f"default {value if isinstance(value, str) else json.dumps(value)}"


def _add(items, path, *traits):
    known = items.setdefault(path or ROOT, [])
    known += [trait for trait in traits if trait not in known]


def fields_of_value(value, whole_numbers=False):
    """The path and the types of everything in a JSON value.

    `whole_numbers` tells integers from other numbers, as a client written in Go does.
    """
    names = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
    names |= {float: "number", int: "integer" if whole_numbers else "number"}
    items = {}

    def visit(value, path):
        path = re.sub(r"(\.(?:children|Queues)\[\])\1$", r"\1", path)  # a tree's levels are alike
        path = re.sub(r"\.job-[0-9]+$", ".JOB", path)
        _add(items, path, f"is {names[type(value)]}")
        if isinstance(value, dict):
            for key, inner in value.items():
                visit(inner, f"{path}.{key}")
        elif isinstance(value, list):
            for inner in value:
                visit(inner, f"{path}[]")

    visit(value, "")
    return {path: sorted(types) for path, types in sorted(items.items())}


def fields_of_schema(schema, document, is_input, path=""):
    """The same for a JSON Schema, whose references point into `document`."""
    items = {}

    def visit(schema, path, references):
        if reference := schema.get("$ref"):
            if reference not in references:  # a recursive schema is followed once
                target = document
                for step in reference.split("/")[1:]:
                    target = target[step]
                visit(target, path, [*references, reference])
            else:
                _add(items, path, "accepts object" if is_input else "is object")
        _add(items, path, *_traits_of_schema(schema, is_input))
        for alternative in [*schema.get("anyOf", ()), *schema.get("oneOf", ())]:
            visit(alternative, path, references)
        for key, inner in schema.get("properties", {}).items():
            visit(inner, f"{path}.{key}", references)
            if is_input and key in schema.get("required", ()):
                _add(items, f"{path}.{key}", REQUIRED)
        for position, inner in enumerate(schema.get("prefixItems", ())):
            visit(inner, f"{path}[{position}]", references)
        for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
            if isinstance(schema.get(keyword), dict):
                visit(schema[keyword], path + suffix, references)

    visit(schema, path, [])
    return items


def _traits_of_schema(schema, is_input):
    types = schema.get("type", [])
    types = [types] if isinstance(types, str) else types
    if not is_input:
        return [f"is {kind}" for kind in types]
    traits = [f"accepts {kind}" for kind in types if kind != "null"]
    choices = [schema["const"]] if "const" in schema else schema.get("enum", ())
    traits += [f"choice {choice}".strip() for choice in choices]
    traits += [f"{name} {schema[name]}" for name in LOWER_BOUNDS + UPPER_BOUNDS if name in schema]
    if schema.get("default") not in (None, "", [], {}):
        traits.append(default(schema["default"]))
    return traits
