"""What the backlog asks of the policies, which it cannot import.

Each field holds the method of the same name from every policy that overrides it.
`policies/interface.py` describes the methods.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.pending.records import EquivalenceClass, Order
from raykorn.protocol.views import Obstacle


class BacklogHooks(NamedTuple):
    rank: Sequence[Callable[[Queue, Order], Order]] = ()
    class_key: Sequence[Callable[[App], Hashable]] = ()
    blocks: Sequence[Callable[[EquivalenceClass], Obstacle | None]] = ()
    on_ask_dequeued: Sequence[Callable[[Request], None]] = ()
    on_class_added: Sequence[Callable[[EquivalenceClass], None]] = ()
    on_class_removed: Sequence[Callable[[EquivalenceClass], None]] = ()
