"""What the backlog asks of the policies, which it cannot import.

Each field of `BacklogHooks` holds the method of the same name from every policy that overrides
it. `policies/interface.py` describes the methods.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.ranking import Key
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.model.shapes import Amounts
from raykorn.actors.core.pending.records import EquivalenceClass, Order
from raykorn.protocol.views import Obstacle


class LeastAsk(NamedTuple):
    """A made-up ask that stands for many real ones, none of which is easier to grant."""

    leaf: Queue | None  # None if they are in several
    limits: tuple[Quota, ...]  # those that all of them count against
    precedence: Key
    starts_app: bool
    planned_runtime: float
    max_runtime: float
    amounts: Amounts  # of one ask, or of a whole gang
    member: Amounts  # what it needs of one node


class Screen(Protocol):
    """Rules out many asks at once that a policy's `approve` would refuse one by one.

    It may let through what `approve` then refuses, but never the reverse.
    """

    def forbids(self, ask: LeastAsk) -> bool:
        """Whether the ask must wait, on whatever node it were placed."""

    def keeps_off(self, ask: LeastAsk, node: Node) -> bool:
        """Whether the ask may not use this node, though it fits there."""


class BacklogHooks(NamedTuple):
    rank: Sequence[Callable[[Queue, Order], Order]] = ()
    class_key: Sequence[Callable[[App], Hashable]] = ()
    planned_runtime: Sequence[Callable[[App, float], float]] = ()
    blocks: Sequence[Callable[[EquivalenceClass], Obstacle | None]] = ()
    screen: Sequence[Callable[[], Screen | None]] = ()
    on_ask_dequeued: Sequence[Callable[[Request], None]] = ()
    on_class_added: Sequence[Callable[[EquivalenceClass], None]] = ()
    on_class_removed: Sequence[Callable[[EquivalenceClass], None]] = ()
    releases_unblock: bool = False  # a release may change the answer of some policy's `blocks`

    def obstacle(self, ask_class: EquivalenceClass) -> Obstacle | None:
        """The answer of the first policy that blocks the class, if one does."""
        for blocks in self.blocks:
            if obstacle := blocks(ask_class):
                return obstacle
        return None
