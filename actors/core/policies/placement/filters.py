"""The users and groups that a placement rule applies to."""

from raykorn.protocol.queues.config import Filter, Names
from raykorn.protocol.queues.rules import compile_pattern


def applies(who: Filter, user: str, groups: list[str]) -> bool:
    if who.users is None and who.groups is None:
        return who.allow
    named = _matches(who.users, user) or any(_matches(who.groups, group) for group in groups)
    return named == who.allow


def _matches(names: Names | None, name: str) -> bool:
    if names and names.pattern:
        return compile_pattern(names.pattern).search(name) is not None
    return names is not None and name in names.listed
