"""A queue named after the user."""

from raykorn.actors.core.policies.placement.names import one_level
from raykorn.protocol.messages import AddApp


def propose(app: AddApp, value: str) -> str:
    return one_level(app.user)
