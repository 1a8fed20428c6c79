"""Placement rules choose an application's queue. Each rule only proposes a name."""

from collections.abc import Callable

from raykorn.actors.core.policies.placement import fixed, provided, tag, user
from raykorn.protocol.messages import AddApp

# Given the application and the rule's value: a full path, a path below the parent, or "".
RULES: dict[str, Callable[[AddApp, str], str]] = {
    "provided": provided.propose,
    "user": user.propose,
    "fixed": fixed.propose,
    "tag": tag.propose,
}
