"""The only code that changes usage. Nodes, queues, users and applications move together."""

from collections.abc import Iterable

from raykorn.actors.core.model.nodes import Node, NodeIndex
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.pending.backlog import Backlog
from raykorn.actors.core.policies.fair_share import Trails
from raykorn.actors.core.shapes import Shape
from raykorn.protocol.messages import Devices
from raykorn.protocol.queues.config import WILDCARD, Limit


class Ledger:
    def __init__(self, nodes: NodeIndex, backlog: Backlog, trails: Trails) -> None:
        self._nodes = nodes
        self._backlog = backlog
        self._trails = trails

    def open_account(self, app: App) -> None:
        """Find the quotas that the application is charged to, and add what it already holds."""
        quotas: list[Quota] = list(app.queue.chain)
        for queue, holder, limit in limits_on(app.queue, app.user, app.groups):
            if holder not in queue.accounts:
                title = f"{' '.join(holder)} in queue {queue.path}"
                queue.accounts[holder] = Quota(title, limit.max, limit.max_apps)
            quotas.append(queue.accounts[holder])
        app.quotas = tuple(quotas)
        app.limits = tuple(quota for quota in quotas if quota.max or quota.max_apps)
        app.counts_slots = any(quota.max_apps for quota in quotas)
        self._trails.open(app)
        app.books = (app.used, *(q.used for q in quotas), *(trail.used for trail in app.trails))
        self._carry(app, +1)

    def close_account(self, app: App) -> None:
        self._carry(app, -1)
        self._trails.close(app)
        for queue in app.queue.chain:
            if queue.accounts:
                queue.accounts = {name: a for name, a in queue.accounts.items() if a.apps}

    def charge(self, request: Request, node: Node, devices: Devices) -> None:
        request.node, request.devices = node, devices
        node.requests[request.key] = request
        if request.app.trails:
            self._trails.before_change(request.app)
        book(request, +1)
        self._nodes.changed(node)
        self._backlog.usage_changed(request.app)
        if not request.app.has_slot:
            self.set_slot(request.app, True)

    def credit(self, request: Request) -> None:
        if (node := request.node) is None:
            return
        if request.app.trails:
            self._trails.before_change(request.app)
        book(request, -1)
        del node.requests[request.key]
        request.node = None
        self.room_on(node)
        self._backlog.usage_changed(request.app)
        self._backlog.room_in(request.app.limits)

    def set_slot(self, app: App, taken: bool) -> None:
        if app.has_slot != taken:
            app.has_slot = taken
            for quota in app.quotas:
                quota.running += 1 if taken else -1
            if app.counts_slots:
                self._backlog.regroup(app)
            self._backlog.room_in(() if taken else app.limits)

    def set_foreign(self, node: Node, key: str, shape: Shape | None) -> None:
        if old := node.foreign.pop(key, None):
            node.book(*old, -1)
        if shape:
            node.foreign[key] = (shape, node.pick_devices(shape))
            node.book(*node.foreign[key], +1)
        self.room_on(node)

    def room_on(self, node: Node) -> None:
        self._nodes.changed(node)
        self._backlog.room_on(node)

    def _carry(self, app: App, sign: int) -> None:
        for quota in app.quotas:
            quota.apps += sign
            quota.running += sign * app.has_slot
        if app.trails:
            self._trails.before_change(app)
        for used in app.books[1:]:
            for name, amount in app.used.items():
                used[name] += sign * amount


def book(request: Request, sign: int) -> None:
    """Move the numbers and nothing else. A plan uses this to try an eviction and take it back."""
    assert request.node
    request.node.book(request.shape, request.devices, sign)
    books = request.app.books
    for name, amount in request.shape.items:
        amount *= sign
        for used in books:
            used[name] += amount


def book_all(requests: Iterable[Request], sign: int) -> None:
    for request in requests:
        book(request, sign)


def limits_on(
    leaf: Queue, user: str, groups: list[str]
) -> list[tuple[Queue, tuple[str, str], Limit]]:
    """The user's limits on the way up from a leaf, and those of the one group that counts."""
    found = []
    group = charged_group(leaf, groups)
    for queue in leaf.chain:
        by_user, by_group = queue.config.user_limits, queue.config.group_limits
        if limit := by_user.get(user) or by_user.get(WILDCARD):
            found.append((queue, ("user", user), limit))
        if limit := by_group.get(group):
            found.append((queue, ("group", group), limit))
    return found


def charged_group(leaf: Queue, groups: list[str]) -> str:
    """The first with a limit, from the leaf up. All whom only `*` matches share one allowance."""
    named = (name for queue in leaf.chain for name in queue.config.group_limits)
    return next((name for name in named if name in groups or name == WILDCARD), "")
