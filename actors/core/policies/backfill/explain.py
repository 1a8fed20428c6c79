"""What `why` says about backfill reservations."""

from collections.abc import Iterator
from math import inf

from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.obstacles.builder import holdings_of, name_jobs, obstacle
from raykorn.actors.core.pending.records import AskGroup, EquivalenceClass
from raykorn.actors.core.policies.backfill.end_times import EndTimes
from raykorn.actors.core.policies.backfill.holders import quota_to_reserve
from raykorn.actors.core.policies.backfill.planning import tasks_given_up_on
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
        if not reservation.holds_capacity:
            text = f"{holder.id} is ahead of it, and {ask_class.leaf.title} keeps a strict order"
        elif ask_class.max_runtime == inf:
            text += ", and this has no time limit"
        if unlimited := _unlimited_tasks(state, reservation):
            text += f"; {holder.id} waits for {unlimited}"
        yield obstacle("booked", text, [(holder.id, reservation.shape.resources)], nodes)


def reserved_for(
    state: PartitionState, reservations: BackfillReservations, app: App
) -> Iterator[Obstacle]:
    for reservation in reservations:
        if reservation.holder.app is app and reservation.holds_capacity:
            text = f"{_capacity(reservation)} is reserved for it"
            if unlimited := _unlimited_tasks(state, reservation):
                text += f"; it waits for {unlimited}"
            yield obstacle("booking", text, nodes=(n.name for n in reservation.plan.members_on))


def not_reserved_for(
    state: PartitionState, end_times: EndTimes, group: AskGroup
) -> Iterator[Obstacle]:
    quota = quota_to_reserve(group.ask_class)
    if tasks := tasks_given_up_on(state, end_times, group.first(), quota):
        text = (
            f"no capacity is reserved for it, because it waits for tasks of {name_jobs(tasks)} "
            "that have no time limit and may never end"
        )
        yield obstacle("no-booking", text, holdings_of(tasks))


def _unlimited_tasks(state: PartitionState, reservation: BackfillReservation) -> str:
    """The tasks that leave the reservation with no certain start, if there are any."""
    running = (r for node in reservation.plan.members_on for r in state.ledger.requests_on(node))
    unlimited = (r for r in running if r.ends_by == inf and r not in reservation.forecast.evictions)
    jobs = name_jobs(filter(reservation.ends_in_time, unlimited))
    return f"tasks with no time limit, of {jobs}" if jobs else ""


def _capacity(reservation: BackfillReservation) -> str:
    capacity = f"capacity for {show(reservation.shape.resources)}"
    if reservation.quota:
        return f"{capacity} under the maximum of {reservation.quota.title}"
    return capacity
