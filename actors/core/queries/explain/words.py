from collections import Counter, defaultdict
from collections.abc import Iterable

from raykorn.protocol.resources import Resources, in_units
from raykorn.protocol.views import Holder, Obstacle

LISTED = 50

PlaceholderSnapshot = Iterable[tuple[str, Resources]]


def obstacle(
    kind: str, text: str, holdings: PlaceholderSnapshot = (), nodes: Iterable[str] = ()
) -> Obstacle:
    """Each job is listed once, in the order given."""
    held: dict[str, Counter[str]] = defaultdict(Counter)
    for job, resources in holdings:
        held[job].update(resources)
    holders = [Holder(job, in_units(+held[job])) for job in list(held)[:LISTED]]
    return Obstacle(kind, text, holders, len(held) - len(holders), sorted(nodes)[:LISTED])


def counted(count: int, noun: str, verb: str, verbs: str) -> str:
    return f"1 {noun} {verb}" if count == 1 else f"{count:,} {noun}s {verbs}"
