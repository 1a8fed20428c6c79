"""Reads the small values of queues.yaml: quantities, ACLs and properties."""

import re

from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.queues.config import WILDCARD, Acl
from raykorn.protocol.queues.properties import PROPERTIES, RAYKORN_PREFIX, WITHOUT_EFFECT
from raykorn.protocol.queues.slips import check_amount, mistaken_resource
from raykorn.protocol.resources import CPU, GPU, MEMORY, Resources, canonical, show_amount
from raykorn.protocol.schema import Report, suggest
from raykorn.protocol.units import parse_quota
from raykorn.protocol.yamlfile import Place

MAX_RESOURCES = 64

NAMES = {
    "user": re.compile(r"[_a-zA-Z][a-zA-Z0-9:#/_.@-]*\$?"),
    "group": re.compile(r"[_a-zA-Z][a-zA-Z0-9:_.-]*"),
}


def read_quantities(report: Report, place: Place, entries: dict[str, str]) -> Resources:
    resources: Resources = {}
    if len(entries) > MAX_RESOURCES:
        report.error(place, f"names more than {MAX_RESOURCES} resources")
        return resources
    for name, text in entries.items():
        check_resource_name(report, (*place, name), name)
        try:
            resources[name] = parse_quota(name, text)
        except BadInput as error:
            instead = mistaken_resource(name)  # warnings are not shown beside errors
            report.error((*place, name), f"{error}; {instead}" if instead else str(error))
        else:
            check_amount(report, (*place, name), name, text, resources[name])
    return resources


def check_resource_name(report: Report, place: Place, name: str) -> None:
    """Any name is legal, so one that looks like a misspelt common resource gets a warning."""
    if name in (CPU, MEMORY, GPU) or (name.endswith("/gpu") and not name.startswith("nv")):
        return
    if instead := mistaken_resource(name):
        report.warn(place, f"counts only a resource named exactly {quote(name)}; {instead}")
    elif hint := suggest(canonical(name), (CPU, MEMORY, GPU)):
        report.warn(place, f"counts only a resource named exactly {quote(name)}{hint}")


def above(name: str, amount: int, what: str, limit: int) -> str:
    """The words for an amount that exceeds a bound."""
    return f"{show_amount(name, amount)} is above {what}, {show_amount(name, limit)}"


def read_app_count(report: Report, place: Place, count: int | None) -> int:
    if count == 0:
        report.warn(place, "0 means no limit, not no applications")
    return count or 0


def read_acl(report: Report, place: Place, text: str) -> Acl:
    if text.strip() == WILDCARD:
        return Acl(everyone=True)
    users, _, groups = text.partition(" ")
    if " " in groups:
        report.error(place, f"{quote(text)} must be 'user,user group,group', with one space")
    elif users.endswith(",") and groups:
        report.warn(place, f"what follows the space, {quote(groups)}, is read as groups")
    if WILDCARD in (users, groups):
        return Acl(everyone=True)
    return Acl(
        users=legal_names(report, place, "user", users.split(",")),
        groups=legal_names(report, place, "group", groups.split(",")),
    )


def legal_names(report: Report, place: Place, kind: str, names: list[str]) -> list[str]:
    legal = []
    for name in filter(None, names):
        if NAMES[kind].fullmatch(name):
            legal.append(name)
        else:
            report.warn(place, f"{quote(name)} is not a {kind} name, and is ignored")
    return legal


def read_properties(report: Report, place: Place, entries: dict[str, str | None]) -> dict[str, str]:
    properties = {name: value or "" for name, value in entries.items()}
    for name, value in properties.items():
        if name in PROPERTIES:
            try:
                PROPERTIES[name].parse(value)
            except BadInput as error:
                if name.startswith(RAYKORN_PREFIX):
                    report.error((*place, name), str(error))
                else:  # YuniKorn loads such a file, so we must
                    report.warn((*place, name), f"{error}; the default is used")
        elif name not in WITHOUT_EFFECT:
            # YuniKorn allows any other property, so only one that looks like a slip gets a warning.
            hint = suggest(name, PROPERTIES)
            if hint or RAYKORN_PREFIX in name:
                report.warn((*place, name), f"has no effect{hint}")
    return properties
