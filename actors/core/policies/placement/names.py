"""Turns a user's name or a tag into a queue's name."""

from raykorn.protocol.queues.config import ROOT


def one_level(text: str) -> str:
    return text.lower().replace(".", "_dot_")


def path_or_one_level(text: str) -> str:
    return text.lower() if text.lower().startswith(f"{ROOT}.") else one_level(text)
