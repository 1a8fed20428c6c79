"""A queue named by one of the application's tags."""

from raykorn.actors.core.policies.placement.names import path_or_one_level
from raykorn.protocol.messages import AddApp


def propose(app: AddApp, value: str) -> str:
    tags = {name.lower(): text for name, text in app.tags.items()}
    return path_or_one_level(tags.get(value, ""))
