"""An ask that can run on one node only evicts ordinary work there, whatever the guarantees."""

from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.policies.preemption.laws import is_movable
from raykorn.actors.core.policies.preemption.plan import Candidates


def candidates(asker: Request, node: Node) -> Candidates:
    here = node.requests.values()
    return {
        victim: () for victim in here if is_movable(victim) and victim.priority <= asker.priority
    }
