"""The queue that the rule names."""

from raykorn.protocol.messages import AddApp


def propose(app: AddApp, value: str) -> str:
    return value
