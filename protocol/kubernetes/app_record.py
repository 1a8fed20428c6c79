"""What the scheduler writes on a pod about its application, for a successor with no journal.

It rides on requests that are sent anyway, such as the bind. Pods keep it across releases, so a
field's name never changes, and a new field needs a default.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec.structs import replace

from raykorn.protocol.kubernetes import contract
from raykorn.protocol.kubernetes.objects import Pod
from raykorn.protocol.queues.config import MAX_QUEUE_DEPTH, QUEUE_NAME, ROOT
from raykorn.protocol.resources import LARGEST

ANNOTATION = "raykorn/application"
UID_LENGTH = 8  # of a pod's UID, this much tells it from the others

Amount = Annotated[int, msgspec.Meta(ge=0, le=LARGEST)]
_QUEUE = re.compile(rf"{ROOT}(\.{QUEUE_NAME.pattern}){{1,{MAX_QUEUE_DEPTH}}}")


class AppRecord(msgspec.Struct, omit_defaults=True, rename="camel"):
    submitted: Annotated[float, msgspec.Meta(ge=0, le=2**32)]  # tells apart two runs of one id
    originator: str  # the start of its first pod's UID
    queue: str = ""
    user: str = ""  # a pod's copy omits the user and groups if they are the pod's own
    groups: list[str] = []
    peak: dict[str, Amount] = {}  # the most that it has held
    replaced: dict[str, Amount] = {}  # how many placeholders, by task group
    gave_up_gang: bool = False  # its pods go on one by one
    # These two are about the pod that has the record.
    pod: str = ""  # the start of its UID, so that a copy of the pod does not inherit the record
    used_placeholder: bool = False


def short_uid(pod: Pod) -> str:
    return pod.metadata.uid[:UID_LENGTH]


def as_annotations(record: AppRecord, pod: Pod, used_placeholder: bool = False) -> dict[str, str]:
    own = replace(record, pod=short_uid(pod), used_placeholder=used_placeholder)
    if (own.user, own.groups) == contract.user_and_groups(pod):
        own.user, own.groups = "", []
    return {ANNOTATION: msgspec.json.encode(own).decode()}


def read_record(pod: Pod) -> AppRecord | None:
    """None if the pod has none of its own, or if someone has made it invalid."""
    if text := pod.metadata.annotations.get(ANNOTATION):
        with suppress(msgspec.MsgspecError, RecursionError):
            record = msgspec.json.decode(text, type=AppRecord)
            if not record.user:
                record.user, record.groups = contract.user_and_groups(pod)
            names = [record.user, *record.groups]
            is_valid = _QUEUE.fullmatch(record.queue) and all(map(contract.is_name, names))
            if is_valid and record.pod == short_uid(pod):
                return record
    return None


def merged(records: Iterable[AppRecord | None]) -> AppRecord | None:
    """The latest run's record. Its numbers only grow, so the largest of each is the newest."""
    found = None
    for record in filter(None, records):
        if found is None or record.submitted > found.submitted:
            found = replace(record, peak=dict(record.peak), replaced=dict(record.replaced))
        elif record.submitted == found.submitted:
            found.gave_up_gang |= record.gave_up_gang
            for ours, theirs in ((found.peak, record.peak), (found.replaced, record.replaced)):
                ours |= {name: max(amount, ours.get(name, 0)) for name, amount in theirs.items()}
    return found
