"""The only code that changes usage. Nodes, queues, users and applications move together.

A charge or a credit is lasting, and is reported to the listener. A trial moves the same numbers,
so that every check sees the cluster as it would be, tells nobody, and is undone when it ends.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from typing_extensions import Self

from raykorn.actors.core.model.node_index import NodeIndex
from raykorn.actors.core.model.nodes import Foreign, Node
from raykorn.actors.core.model.queues import Queue, limits_on
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import App, Meter, Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.protocol.filters import VolumeUse
from raykorn.protocol.messages import Devices
from raykorn.protocol.resources import MILLI, Resources


class UsageListener:
    """Is notified of each lasting change of usage. The backlog is the listener."""

    def usage_changed(self, app: App) -> None:
        """The application holds more or less than before."""

    def running_changed(self, app: App) -> None:
        """The application has begun or ceased to count against a `maxapplications`."""

    def node_freed(self, node: Node) -> None:
        """The node may accept shapes that it refused before."""

    def quotas_freed(self, quotas: tuple[Quota, ...]) -> None:
        """These quotas may allow asks that they blocked before."""


class Trial:
    """Changes of usage that are undone at the end of a `with` block, however it ends.

    Trials may nest. Lasting charges and credits may be made during one, except of a request that
    it has released.
    """

    __slots__ = ("_nodes", "_released", "_changes", "_reordered")

    def __init__(self, nodes: NodeIndex) -> None:
        self._nodes = nodes
        self._released: dict[Request, None] = {}  # to be charged again at the end
        # The other changes, as the arguments that were given to `_adjust`.
        self._changes: list[tuple[Node, Shape, Devices, tuple[Resources, ...], int, bool]] = []
        self._reordered: list[Node] = []  # to be moved back in the node index at the end

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for node, shape, devices, sums, sign, with_tags in self._changes:
            _adjust(node, shape, devices, sums, -sign, with_tags)
        for request in self._released:
            _adjust_for(request, +1)
        for node in self._reordered:
            self._nodes.changed(node)

    # On a node and in the quotas

    def release(self, requests: Iterable[Request]) -> None:
        """As if these allocations had ended."""
        for request in requests:
            assert request not in self._released
            _adjust_for(request, -1)
            self._released[request] = None

    def restore(self, requests: Iterable[Request]) -> None:
        """Take back this trial's release of these allocations."""
        for request in requests:
            del self._released[request]
            _adjust_for(request, +1)

    def place(self, request: Request, node: Node) -> Devices:
        """As if the ask had been granted on the node. Returns the GPUs that it would get."""
        devices = node.pick_devices(request.shape)
        self._change(node, request.shape, devices, request.app.usage_sums, +1, with_tags=True)
        return devices

    # On a node alone, for plans that check quotas by other means

    def vacate(self, requests: Iterable[Request]) -> None:
        """As if these allocations had given their resources back to their nodes."""
        for request in requests:
            assert request.node
            self._change(request.node, request.shape, request.devices, (), -1, with_tags=False)

    def occupy(self, node: Node, shape: Shape, devices: Devices, with_tags: bool = False) -> None:
        """As if an ask of this shape ran on the node. With tags, pod affinity sees it too."""
        self._change(node, shape, devices, (), +1, with_tags)

    def reorder(self, node: Node) -> None:
        """Let the node index see this trial's changes to the node. A search needs that."""
        self._nodes.changed(node)
        self._reordered.append(node)

    def _change(
        self,
        node: Node,
        shape: Shape,
        devices: Devices,
        sums: tuple[Resources, ...],
        sign: int,
        with_tags: bool,
    ) -> None:
        _adjust(node, shape, devices, sums, sign, with_tags)
        self._changes.append((node, shape, devices, sums, sign, with_tags))


class Ledger:
    def __init__(self, nodes: NodeIndex) -> None:
        self.listener = UsageListener()
        self._nodes = nodes
        # What is charged on each node. A node with nothing on it may be missing.
        self._on_node: dict[Node, dict[Request, None]] = defaultdict(dict)
        self._foreign_nodes: dict[str, Node] = {}  # the node of each foreign allocation, by key
        # The same for each leaf that has any, by priority.
        self._in_leaf: dict[Queue, dict[int, dict[Request, None]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        # The requests whose charge or end has changed, while some index wants to know.
        self.changed: dict[Request, None] | None = None

    def trial(self) -> Trial:
        return Trial(self._nodes)

    def requests_on(self, node: Node) -> Collection[Request]:
        """The allocations and nominations that are charged on the node, oldest first."""
        return self._on_node.get(node, ())

    def busy_leaves(self) -> Collection[Queue]:
        return self._in_leaf.keys()

    def requests_in(self, leaf: Queue) -> Mapping[int, Collection[Request]]:
        """The allocations and nominations that are charged to the leaf, by priority."""
        return self._in_leaf.get(leaf, {})

    def note_change(self, request: Request) -> None:
        if self.changed is not None:
            self.changed[request] = None

    # Accounts

    def open_account(self, app: App) -> None:
        """Find the quotas that the application is charged to, and add what it already holds."""
        quotas: list[Quota] = list(app.queue.chain)
        for queue, (kind, name), limit in limits_on(app.queue, app.user, app.groups):
            if (kind, name) not in queue.user_quotas:
                title = f"{kind} {name} in queue {queue.path}"
                queue.user_quotas[kind, name] = Quota(title, limit.max, limit.max_apps)
            quotas.append(queue.user_quotas[kind, name])
        app.quotas = tuple(quotas)
        app.limits = tuple(quota for quota in quotas if quota.max or quota.max_apps)
        app.has_max_apps = any(quota.max_apps for quota in quotas)
        app.usage_sums = (app.used, *(quota.used for quota in quotas))
        _count_app(app, +1)

    def add_meter(self, app: App, meter: Meter) -> None:
        """Until the account is closed, the meter's sum includes the application's usage."""
        app.meters += (meter,)
        app.usage_sums += (meter.used,)
        meter.before_change()
        _add(meter.used, app.used, +1)

    def close_account(self, app: App) -> None:
        """Take the application out of its quotas and meters. Its nodes are still charged."""
        _count_app(app, -1)
        for meter in app.meters:
            meter.before_change()
            _add(meter.used, app.used, -1)
        app.meters = ()
        for queue in app.queue.chain:
            if queue.user_quotas:
                queue.user_quotas = {
                    owner: quota for owner, quota in queue.user_quotas.items() if quota.total_apps
                }

    def set_running(self, app: App, running: bool) -> None:
        """Say whether the application counts against `maxapplications`."""
        if app.counts_as_running == running:
            return
        app.counts_as_running = running
        for quota in app.quotas:
            quota.running_apps += 1 if running else -1
        if app.has_max_apps:
            self.listener.running_changed(app)
        if not running:
            self.listener.quotas_freed(app.limits)

    # Allocations

    def charge(self, request: Request, node: Node, devices: Devices) -> None:
        app = request.app
        request.node, request.devices = node, devices
        self._enter(request, node)
        for meter in app.meters:
            meter.before_change()
        _adjust(node, request.shape, devices, app.usage_sums, +1, True)
        self._nodes.changed(node)
        self.listener.usage_changed(app)
        if not app.counts_as_running:
            self.set_running(app, True)

    def credit(self, request: Request) -> None:
        """Give back what the request is charged for, if anything."""
        app, node = request.app, request.node
        if node is None:
            return
        for meter in app.meters:
            meter.before_change()
        _adjust(node, request.shape, request.devices, app.usage_sums, -1, True)
        self._strike(request, node)
        request.node = None
        self.capacity_freed(node)
        self.listener.usage_changed(app)
        self.listener.quotas_freed(app.limits)

    def transfer(self, old: Request, new: Request) -> None:
        """Pass a charge to an equal ask of the same application. No usage changes."""
        assert old.node
        self._enter(new, old.node)
        self._strike(old, old.node)
        self._nodes.changed(old.node)  # its capacity will be free at another time
        new.node, new.devices, old.node = old.node, old.devices, None

    def set_devices(self, request: Request, devices: Devices) -> None:
        """Charge a nomination for other GPUs of the same node."""
        assert request.node
        if devices != request.devices:
            _adjust(request.node, request.shape, request.devices, (), -1, with_tags=False)
            request.devices = devices
            _adjust(request.node, request.shape, devices, (), +1, with_tags=False)

    def set_tags(
        self, request: Request, tags: tuple[str, ...], volumes: tuple[VolumeUse, ...]
    ) -> None:
        assert request.node
        before = request.shape.volumes
        _adjust_for(request, -1)
        request.shape = request.shape.with_tags(tags, volumes)
        _adjust_for(request, +1)
        if volumes != before:
            self.capacity_freed(request.node)

    def set_priority(self, request: Request, priority: int) -> None:
        if node := request.node:
            self._strike(request, node)
        request.priority = priority
        if node:
            self._enter(request, node)

    def _enter(self, request: Request, node: Node) -> None:
        self._on_node[node][request] = None
        if request.shape.required_node:
            node.required_by[request] = None
        self._in_leaf[request.app.queue][request.priority][request] = None
        if self.changed is not None:
            self.changed[request] = None

    def _strike(self, request: Request, node: Node) -> None:
        del self._on_node[node][request]
        if request.shape.required_node:
            del node.required_by[request]
        by_priority = self._in_leaf[request.app.queue]
        peers = by_priority[request.priority]
        del peers[request]
        if not peers:
            del by_priority[request.priority]
            if not by_priority:
                del self._in_leaf[request.app.queue]
        if self.changed is not None:
            self.changed[request] = None

    # Nodes

    def add_foreign(self, key: str, node: Node, shape: Shape, tags: dict[str, str]) -> None:
        """Charge the node for work that someone else placed. Its GPUs are a guess."""
        self.remove_foreign(key)
        devices = node.pick_devices(shape)
        self._foreign_nodes[key] = node
        node.foreign[key] = Foreign(shape, devices, tags)
        _adjust(node, shape, devices, (), +1, with_tags=True)
        self.capacity_freed(node)  # its tags may satisfy another pod's affinity

    def remove_foreign(self, key: str) -> None:
        if node := self._foreign_nodes.pop(key, None):
            shape, devices, _ = node.foreign.pop(key)
            _adjust(node, shape, devices, (), -1, with_tags=True)
            self.capacity_freed(node)

    def forget_node(self, node: Node) -> None:
        """The node is being removed, and its requests have been credited."""
        for key in list(node.foreign):
            self.remove_foreign(key)
        self._on_node.pop(node, None)

    def set_volume_limits(self, node: Node, changes: Mapping[str, int | None]) -> None:
        for pool, limit in changes.items():
            if limit is None:
                node.volumes.limits.pop(pool, None)
            else:
                node.volumes.limits[pool] = limit
        self.capacity_freed(node)

    def capacity_freed(self, node: Node) -> None:
        """Tell the node index and the listener that the node may accept more than before."""
        self._nodes.changed(node)
        self.listener.node_freed(node)


def _adjust(
    node: Node,
    shape: Shape,
    devices: Devices,
    sums: tuple[Resources, ...],
    sign: int,
    with_tags: bool,
) -> None:
    """Add the shape to the usage of the node and to each sum (+1), or take it away (-1)."""
    free = node.free
    for name, amount in shape.items:
        amount *= sign
        free[name] -= amount
        for used in sums:
            used[name] += amount
    if devices:
        for device in devices:
            node.gpu_use[device] += sign * min(shape.gpu, MILLI)
    if shape.volumes:
        node.volumes.count(shape.volumes, sign)
    if shape.tags and with_tags:
        node.topology.count(node, shape.tags, sign)


def _adjust_for(request: Request, sign: int) -> None:
    assert request.node
    _adjust(request.node, request.shape, request.devices, request.app.usage_sums, sign, True)


def _count_app(app: App, sign: int) -> None:
    for quota in app.quotas:
        quota.total_apps += sign
        if app.counts_as_running:
            quota.running_apps += sign
        _add(quota.used, app.used, sign)


def _add(total: Resources, amounts: Resources, sign: int) -> None:
    for name, amount in amounts.items():
        total[name] += sign * amount
