"""The `notifications` of ray-config.yaml. A webhook's URL is a secret, so no error repeats it."""

import hashlib
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from raykorn.protocol.errors import quote
from raykorn.protocol.queues.config import QUEUE_NAME, QUEUE_NAME_RULE, ROOT
from raykorn.protocol.schema import Model, suggest

JOB_ENDS = ("succeeded", "failed", "cancelled")
EVENTS = (*JOB_ENDS, "preempted", "budget", "drained")
MAX_WEBHOOKS = 16
MAX_URL = 4096

_EXAMPLE = '{url: "https://hooks.example/x"}'


def _check_url(url: str) -> str:
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError("must begin with https:// or http://")
    if len(url) > MAX_URL:
        raise ValueError(f"has at most {MAX_URL:,} characters")
    if not (url.isascii() and url.isprintable()) or " " in url:
        raise ValueError("has a space or a character that is not ASCII; percent-encode it")
    try:
        parts = urlsplit(url)
        is_valid = bool((parts.hostname or "").encode("idna")) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("has no valid host and port")
    return url


def _check_event(name: str) -> str:
    if name not in EVENTS:
        raise ValueError(f"{quote(name)} is not one of {', '.join(EVENTS)}{suggest(name, EVENTS)}")
    return name


def _full_path(queue: str) -> str:
    if not all(QUEUE_NAME.fullmatch(part) for part in queue.split(".")):
        raise ValueError(f"{quote(queue)} cannot be a queue: {QUEUE_NAME_RULE}")
    path = queue.lower()
    return path if path.partition(".")[0] == ROOT else f"{ROOT}.{path}"


class Notification(Model):
    url: Annotated[str, AfterValidator(_check_url)] = Field(repr=False)
    events: list[Annotated[str, AfterValidator(_check_event)]] = []  # none means all
    queues: list[Annotated[str, AfterValidator(_full_path)]] = []  # each with those below it

    @model_validator(mode="before")
    @classmethod
    def _refuse_bare_url(cls, data: Any) -> Any:
        """The usual messages for these two slips would quote the URL."""
        if isinstance(data, str) or (isinstance(data, dict) and any("/" in key for key in data)):
            raise ValueError(f"must be a mapping such as {_EXAMPLE}, with a space after url:")
        return data

    @property
    def key(self) -> str:
        """Names the webhook in the journal."""
        return hashlib.sha256(self.url.encode()).hexdigest()[:32]

    def wants(self, event: str, queue: str) -> bool:
        if self.events and event not in self.events:
            return False
        if not self.queues or event == "drained":  # a node is in no queue
            return True
        return any(f"{queue}.".startswith(f"{wanted}.") for wanted in self.queues)


def _check_list(entries: Any) -> Any:
    if not isinstance(entries, list):
        raise ValueError(f"must be a list, such as [{_EXAMPLE}]")
    if len(entries) > MAX_WEBHOOKS:
        raise ValueError(f"has at most {MAX_WEBHOOKS} entries")
    return entries


Notifications = Annotated[list[Notification], BeforeValidator(_check_list)]
