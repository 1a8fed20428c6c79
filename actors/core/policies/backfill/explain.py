"""What `why` says about backfill reservations."""

from collections.abc import Iterator
from math import inf

from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.obstacles.builder import name_jobs, obstacle
from raykorn.actors.core.pending.records import EquivalenceClass
from raykorn.actors.core.policies.backfill.reservation import BackfillReservation
from raykorn.actors.core.policies.backfill.reservations import BackfillReservations
from raykorn.protocol.resources import show
from raykorn.protocol.views import Obstacle


def reserved_for_others(
    state: PartitionState,
    reservations: BackfillReservations,
    request: Request,
    ask_class: EquivalenceClass,
) -> Iterator[Obstacle]:
    members = ask_class.shape.distinct_members()
    for reservation in reservations.binding(request, ask_class):
        holder, nodes = reservation.holder.app, []
        if not reservation.has_time_for(ask_class):
            nodes = [n.name for n in reservation.plan.members_on if any(map(n.could_hold, members))]
        if holder is request.app or not (nodes or reservation.forbids(ask_class)):
            continue
        text = f"{_capacity(reservation)} is reserved for {holder.id}"
        if ask_class.max_runtime == inf:
            text += ", and this has no time limit"
        if unlimited := _unlimited_tasks(state, reservation):
            text += f"; {holder.id} waits for {unlimited}"
        yield obstacle("booked", text, [(holder.id, reservation.shape.resources)], nodes)


def reserved_for(
    state: PartitionState, reservations: BackfillReservations, app: App
) -> Iterator[Obstacle]:
    for reservation in reservations:
        if reservation.holder.app is app:
            text = f"{_capacity(reservation)} is reserved for it"
            if unlimited := _unlimited_tasks(state, reservation):
                text += f"; it waits for {unlimited}"
            yield obstacle("booking", text, nodes=(n.name for n in reservation.plan.members_on))


def _unlimited_tasks(state: PartitionState, reservation: BackfillReservation) -> str:
    """The tasks that leave the reservation with no known start, if there are any."""
    if reservation.plan.start < inf:
        return ""
    running = (r for node in reservation.plan.members_on for r in state.ledger.requests_on(node))
    jobs = name_jobs(request for request in running if request.ends_by == inf)
    return f"tasks with no time limit, of {jobs}" if jobs else ""


def _capacity(reservation: BackfillReservation) -> str:
    capacity = f"capacity for {show(reservation.shape.resources)}"
    if reservation.quota:
        return f"{capacity} under the maximum of {reservation.quota.title}"
    return capacity
