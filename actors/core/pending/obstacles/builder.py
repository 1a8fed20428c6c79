"""Builds the obstacles that `why` shows."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from raykorn.actors.core.model.records import Request
from raykorn.protocol.resources import Resources, in_units
from raykorn.protocol.views import Holder, Obstacle

MAX_LISTED = 50  # jobs, and nodes, in one obstacle
GROUPS_EXPLAINED = 16  # of one application's different asks
MAX_NAMED = 3  # jobs in one sentence

Holdings = Iterable[tuple[str, Resources]]  # a job's id, and what it holds or wants


def obstacle(kind: str, text: str, holdings: Holdings = (), nodes: Iterable[str] = ()) -> Obstacle:
    """Each job is listed once, with the sum of its holdings, in the order given."""
    held: dict[str, Counter[str]] = defaultdict(Counter)
    unlisted = set()
    for job, resources in holdings:
        if job in held or len(held) < MAX_LISTED:
            held[job].update(resources)
        else:
            unlisted.add(job)
    holders = [Holder(job, in_units(+amounts)) for job, amounts in held.items()]
    return Obstacle(
        kind,
        text,
        holders,
        more_holders=len(unlisted),
        nodes=sorted(nodes)[:MAX_LISTED],
    )


def holdings_of(requests: Iterable[Request]) -> Holdings:
    return ((request.app.id, request.shape.resources) for request in requests)


def name_jobs(requests: Iterable[Request]) -> str:
    """The first few jobs that the requests belong to, such as "job-1, job-2"."""
    jobs = list(dict.fromkeys(request.app.id for request in requests))
    named = ", ".join(jobs[:MAX_NAMED])
    return f"{named} and others" if len(jobs) > MAX_NAMED else named


def counted(count: int, noun: str, singular_verb: str, plural_verb: str) -> str:
    return f"1 {noun} {singular_verb}" if count == 1 else f"{count:,} {noun}s {plural_verb}"
