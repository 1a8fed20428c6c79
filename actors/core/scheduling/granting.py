"""Serves the backlog in its order. Each step grants an ask, or finds out why it must wait."""

from raykorn.actors.core.model import node_search
from raykorn.actors.core.model.node_search import Placement
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.backlog import Backlog
from raykorn.actors.core.policies.interface import Policies
from raykorn.protocol.messages import GangGranted

# Messages, queries and a stop get their turn between passes, and the shim starts on one pass's
# grants while the core decides the next.
STEPS_PER_PASS = 250
WORK_PER_PASS = 40_000  # in the units of `PartitionState.work`


def grant_in_order(
    state: PartitionState, backlog: Backlog, policies: Policies, shares: int = 1
) -> bool:
    """Returns whether it had done so many shares of work before it ran out of asks."""
    stop_at = state.work + shares * WORK_PER_PASS
    clock, node_searches = state.latencies.clock, state.latencies.node_searches
    for _ in range(shares * STEPS_PER_PASS):
        if state.work >= stop_at:
            break

        # 1. Take the first ask that no quota or policy blocks, unless a policy puts another first.
        if (ask_class := backlog.next_class()) is None:
            return False
        for policy in policies.with_goes_first:
            if request := policy.goes_first(ask_class):
                ask_class = backlog.class_of(request)
                break
        else:
            request = ask_class.first()

        # 2. Find a node for it, or for each member of its gang.
        find_node, began = ask_class.pending_queue.order.find_node, clock()
        placement = node_search.place(state, ask_class.shape, find_node)
        node_searches.add(clock() - began)
        if placement is None:
            backlog.mark_unplaceable(ask_class)
            state.work += len(state.nodes.by_name) + len(ask_class.shape.members)
            continue

        # 3. Let each policy move it to other nodes, or hold it back.
        for policy in policies.with_approve:
            if (placement := policy.approve(request, ask_class, placement)) is None:
                break
        else:
            # 4. Charge it, and tell the shim.
            grant(state, backlog, request, placement, backlog.waited_for(ask_class))
    return True


def grant(
    state: PartitionState, backlog: Backlog, request: Request, placement: Placement, waited_for: str
) -> None:
    backlog.remove(request)
    if request.pending_gang:
        members = request.pending_gang.members
        for member, (node, devices) in zip(members, placement, strict=True):
            state.ledger.charge(member, node, devices)
        state.outbox.append(GangGranted([state.grant(member, waited_for) for member in members]))
    else:
        ((node, devices),) = placement
        state.ledger.charge(request, node, devices)
        state.outbox.append(state.grant(request, waited_for))
