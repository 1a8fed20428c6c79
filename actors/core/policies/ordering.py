"""YuniKorn's order of queues, applications and nodes, which the other ranking policies refine."""

from collections.abc import Mapping

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.ranking import Key
from raykorn.actors.core.model.records import App
from raykorn.actors.core.pending.records import Order, PendingApp, PendingQueue
from raykorn.actors.core.policies.interface import Policy
from raykorn.protocol.messages import AddApp
from raykorn.protocol.resources import CPU, GPU, MEMORY, MILLI, Resources

DEFAULT_NODE_WEIGHTS = {CPU: 1.0, MEMORY: 1.0}


class Ordering(Policy):
    def on_configured(self) -> None:
        """`nodesortpolicy`: `fair` spreads work out, and `binpacking` keeps nodes empty."""
        config = self.state.config
        self.state.nodes.sort_by(
            config.node_weights or DEFAULT_NODE_WEIGHTS,
            fullest_first=config.node_policy == "binpacking",
        )

    def refuses(self, app: AddApp, leaf: Queue) -> str:
        # Under `fair`, two gangs could each get half of their placeholders and wait for ever.
        if app.task_groups and leaf.properties.app_order != "fifo":
            return f"task groups need a fifo queue, and {leaf.path} is not one"
        return ""

    def rank(self, queue: Queue, order: Order) -> Order:
        order = order._replace(rank_queue=_least_used_queue_first)
        if queue.properties.app_order == "fair":
            return order._replace(
                rank_app=_least_used_app_first, follows_usage=True, shares_fairly=True
            )
        return order._replace(rank_app=_oldest_app_first)


def queue_key(pending: PendingQueue, share: float) -> Key:
    """Priority and the share in use, in the order that the parent asks for, then two tie-breaks."""
    queue, urgency = pending.queue, -(pending.priority or 0)
    if (parent := queue.parent) and parent.properties.by_priority:
        return (urgency, share, -pending.pending_size, queue.serial)
    return (share, urgency, -pending.pending_size, queue.serial)


def app_key(pending: PendingApp, order_key: object, overdue: bool = False) -> Key:
    """Priority, whether it has waited too long, the policy's own key, then two tie-breaks."""
    app, urgency = pending.app, -(pending.priority or 0)
    first = urgency if app.queue.properties.by_priority else 0
    return (first, not overdue, order_key, urgency, app.serial)


def dominant_share(used: Mapping[str, float], entitlement: Resources) -> float:
    """The largest fraction of the entitlement that is used, over all resources."""
    largest = 0.0
    for name, amount in used.items():
        if amount and name in entitlement:
            share = amount / (entitlement[name] or amount)
            if share > largest:
                largest = share
    return largest


def shares_of_guarantee(app: App) -> list[float]:
    """Its shares of the leaf's guarantee, largest first.

    What is not guaranteed counts by its bare amount in YuniKorn's units, where a GPU is 1.
    """
    guaranteed = app.queue.guaranteed
    shares = (
        amount / (guaranteed.get(name) or (MILLI if name == GPU else 1))
        for name, amount in app.used.items()
        if amount
    )
    return sorted(shares, reverse=True)


def _least_used_queue_first(pending: PendingQueue) -> Key:
    return queue_key(pending, dominant_share(pending.queue.used, pending.entitlement))


def _oldest_app_first(pending: PendingApp) -> Key:
    return app_key(pending, pending.app.serial)


def _least_used_app_first(pending: PendingApp) -> Key:
    return app_key(pending, shares_of_guarantee(pending.app))
