"""The queue that the application asked for."""

from raykorn.actors.core.policies.placement.names import path_or_one_level
from raykorn.protocol.messages import AddApp


def propose(app: AddApp, value: str) -> str:
    return path_or_one_level(app.queue)
