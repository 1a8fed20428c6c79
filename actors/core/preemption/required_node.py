"""An ask that can run on one node only evicts ordinary work there, whatever the guarantees."""

from raykorn.actors.core.nodes import Node
from raykorn.actors.core.preemption.laws import is_movable
from raykorn.actors.core.preemption.plan import Candidates
from raykorn.actors.core.records import Request


def candidates(asker: Request, node: Node) -> Candidates:
    here = node.requests.values()
    return {
        victim: () for victim in here if is_movable(victim) and victim.priority <= asker.priority
    }
