"""Orders for applications, queues and nodes. The smallest key goes first."""

from collections.abc import Callable

from raykorn.actors.core.model.records import App
from raykorn.actors.core.policies.ordering import (
    apps_fair,
    apps_fifo,
    apps_smallest,
    nodes_binpacking,
    nodes_fair,
)

APP_ORDERS: dict[str, Callable[[App], object]] = {
    "fifo": apps_fifo.standing,
    "fair": apps_fair.standing,
    "smallest-first": apps_smallest.standing,
}
NODE_ORDERS = {"fair": nodes_fair.score, "binpacking": nodes_binpacking.score}
