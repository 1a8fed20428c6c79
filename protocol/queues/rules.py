"""Reads and checks placement rules."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import re2

from raykorn.protocol.errors import quote
from raykorn.protocol.queues.config import (
    MAX_QUEUE_DEPTH,
    QUEUE_NAME,
    QUEUE_NAME_RULE,
    ROOT,
    Filter,
    Names,
    QueueConfig,
    Rule,
    path_and_ancestors,
)
from raykorn.protocol.queues.schema import FilterEntry, RuleEntry
from raykorn.protocol.queues.values import NAMES, legal_names
from raykorn.protocol.schema import Report
from raykorn.protocol.yamlfile import Place

RULES = ("provided", "user", "fixed", "tag")
MAX_RULES = 256
MAX_PATTERN = 1024


@lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> Any:
    """RE2 is the dialect of YuniKorn's filters, and it matches in linear time."""
    options = re2.Options()
    options.log_errors = False
    options.max_mem = 2 * 2**20
    return re2.compile(pattern, options)


def is_qualified(name: str) -> bool:
    return name == ROOT or name.startswith(f"{ROOT}.")


def read_rules(
    report: Report,
    place: Place,
    entries: list[RuleEntry],
    queues: Mapping[str, QueueConfig],
    declared_parents: Collection[str],
) -> list[Rule]:
    if len(entries) > MAX_RULES:
        report.error(place, f"a partition has at most {MAX_RULES} rules")
        return []
    rules = [_read_rule(report, (*place, n), entry) for n, entry in enumerate(entries)]
    for number, rule in enumerate(rules):
        if cause := _unreachable(rule, queues, declared_parents):
            report.error((*place, number), cause)
        elif rule.name == "fixed" and not rule.parent:
            named = queues.get(rule.value) or queues.get(f"{ROOT}.{rule.value}")
            if named and not named.leaf:
                report.warn((*place, number), f"never matches, since {named.path} is a parent")
    return rules


def _read_rule(report: Report, place: Place, entry: RuleEntry) -> Rule:
    name, value = entry.name.lower(), entry.value.lower()
    if name not in RULES:
        report.error((*place, "name"), f"{quote(entry.name)} is not one of {', '.join(RULES)}")
    elif name in ("fixed", "tag") and not value:
        report.error((*place, "value"), f"a {name} rule needs a value")
    elif name == "fixed" and not all(QUEUE_NAME.fullmatch(part) for part in value.split(".")):
        report.error(
            (*place, "value"), f"{quote(entry.value)} is not a valid name: {QUEUE_NAME_RULE}"
        )
    elif name == "fixed" and is_qualified(value) and entry.parent:
        report.error((*place, "parent"), f"{value} is a full path, and cannot have a parent rule")
    parent = _read_rule(report, (*place, "parent"), entry.parent) if entry.parent else None
    who = _read_filter(report, (*place, "filter"), entry.filter)
    return Rule(name, entry.create, value, who, parent)


def _read_filter(report: Report, place: Place, entry: FilterEntry) -> Filter:
    if entry.type.lower() not in ("", "allow", "deny"):
        report.error((*place, "type"), f"{quote(entry.type)} is not allow or deny")
    return Filter(
        entry.type.lower() != "deny",
        _read_names(report, (*place, "users"), "user", entry.users),
        _read_names(report, (*place, "groups"), "group", entry.groups),
    )


def _read_names(report: Report, place: Place, kind: str, names: list[str]) -> Names | None:
    if not names:
        return None
    if len(names) > 1:
        return Names(legal_names(report, place, kind, names))
    (only,) = names
    if not re.search(r"[\^$*+?()\[{}|]", only):
        if not NAMES[kind].fullmatch(only):
            report.error(place, f"{quote(only)} is neither a {kind} name nor a pattern")
        return Names([only])
    if len(only) > MAX_PATTERN:
        report.error(place, f"a pattern has at most {MAX_PATTERN} characters")
        return None
    try:
        compile_pattern(only)
    except re2.error as error:
        detail = error.args[0].decode(errors="replace")[:80]
        report.error(place, f"{quote(only)} is not a usable RE2 pattern: {detail}")
    return Names(pattern=only)


def _unreachable(
    rule: Rule, queues: Mapping[str, QueueConfig], declared_parents: Collection[str]
) -> str:
    """Why the fixed start of a rule's path can never be used, if that is so."""
    chain = [rule]
    while chain[0].parent:
        chain.insert(0, chain[0].parent)
    # How many rules at the start of the chain are fixed.
    fixed = next((n for n, link in enumerate(chain) if link.name != "fixed"), len(chain))
    values = [link.value for link in chain[:fixed]]
    if not values or not all(values) or any(map(is_qualified, values[1:])):
        return ""
    path = ".".join(values if is_qualified(values[0]) else [ROOT, *values])
    if path.count(".") > MAX_QUEUE_DEPTH:
        return f"queues nest at most {MAX_QUEUE_DEPTH} deep"
    if path in queues:
        if fixed < len(chain):
            return "" if path in declared_parents else f"queue {path} needs parent: true"
        return "" if path not in declared_parents else f"{path} is a parent, and jobs go in leaves"
    nearest = [queues[above] for above in path_and_ancestors(path) if above in queues][-1]
    if nearest.leaf:
        return f"{quote(path)} cannot be created below the leaf {nearest.path}"
    return "" if rule.create else f"{quote(path)} does not exist, and the rule has no create: true"
