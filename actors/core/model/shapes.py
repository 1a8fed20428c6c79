"""A shape is what an ask needs of a node: its resources and its constraints.

Asks that need the same thing share one Shape object, so shapes compare by identity, and the
result of a search for one ask holds for all the others.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from weakref import WeakValueDictionary

from msgspec.structs import replace

from raykorn.protocol.filters import NodeFilter, VolumeUse
from raykorn.protocol.messages import Ask, AskGang, Demand
from raykorn.protocol.resources import GPU, MILLI, Resources, nonzero, total

Amounts = tuple[tuple[str, int], ...]  # resources, in the form that is quickest to loop over


class Shape:
    __slots__ = (
        "resources", "items", "total_size", "gpu", "selector", "selector_text", "required_node",
        "filter", "tags", "volumes", "has_node_constraints", "has_pod_affinity", "members",
        "gang_resources", "same_label", "same_required", "prefers_even", "kind", "is_valid",
        "__weakref__",
    )  # fmt: skip

    def __init__(
        self,
        resources: Resources,
        *,
        selector: dict[str, str] | None = None,
        required_node: str = "",
        filter: NodeFilter | None = None,
        tags: tuple[str, ...] = (),
        volumes: tuple[VolumeUse, ...] = (),
        members: tuple[Shape, ...] = (),
        gang_resources: Resources | None = None,
        same_label: str = "",
        same_required: bool = False,
        prefers_even: bool = False,
    ) -> None:
        self.resources = nonzero(resources)  # for a gang, the sum over its members
        self.items: Amounts = tuple(self.resources.items())
        self.is_valid = min(self.resources.values(), default=0) > 0  # an ask may have it
        self.total_size = sum(resources.values())  # it mixes units, so it only breaks ties
        self.gpu = resources.get(GPU, 0)  # in thousandths of a device

        self.selector = selector or {}  # labels that the node must have
        self.selector_text = ", ".join(map("=".join, self.selector.items()))
        self.required_node = required_node  # the only node that it may use, if it names one
        self.filter = filter  # a pod's tolerations, affinities and spread
        self.tags = tags  # what the filters of other pods see of it
        self.volumes = volumes  # they count against its node's limits
        self.has_node_constraints = bool(selector or required_node or filter)
        # Whether it fits on a node also depends on which pods run on other nodes.
        self.has_pod_affinity = bool(filter and (filter.avoid or filter.near or filter.spread))

        self.members = members  # for a gang, the shape of each member
        # For a gang's member, the whole gang's resources. For any other shape, its own.
        self.gang_resources = gang_resources or self.resources
        self.same_label = same_label  # a gang's nodes should all have one value of this label
        self.same_required = same_required  # it waits rather than span several values
        self.prefers_even = prefers_even  # each of its nodes should have as many members

        # Shapes of one kind want the same resources from the same nodes, in whatever amounts.
        self.kind: Hashable = (frozenset(resources), self.selector_text, filter)
        if members:
            self.kind = max(members, key=lambda member: len(member.items)).kind

    @property
    def device_count(self) -> int:
        """How many GPUs it uses, in whole or in part."""
        return -(-self.gpu // MILLI)

    def distinct_members(self) -> list[Shape]:
        """The different shapes in a gang. For any other shape, the shape itself."""
        return list(dict.fromkeys(self.members)) if self.members else [self]

    def demands(self, times: int = 1) -> list[Demand]:
        """What so many asks of this shape need, in the form that an autoscaler is given."""
        counts = Counter(self.members or (self,))
        return [Demand(shape.resources, n * times, shape.selector) for shape, n in counts.items()]

    def with_tags(self, tags: tuple[str, ...], volumes: tuple[VolumeUse, ...]) -> Shape:
        return Shape(
            self.resources,
            selector=self.selector,
            required_node=self.required_node,
            filter=self.filter,
            tags=tags,
            volumes=volumes,
        )

    def excluding(self, nodes: frozenset[str]) -> Shape:
        """The same needs, but not on the nodes of these names."""
        filter = self.filter or NodeFilter()
        return Shape(
            self.resources,
            selector=self.selector,
            required_node=self.required_node,
            filter=replace(filter, excluded=filter.excluded | nodes if filter.excluded else nodes),
            tags=self.tags,
            volumes=self.volumes,
            gang_resources=self.gang_resources,
        )

    def covers(self, other: Shape) -> bool:
        """Whether it is at least as large in every resource. A member counts as its whole gang."""
        if other is self:
            return True
        return all(self.gang_resources.get(name, 0) >= amount for name, amount in other.items)


class Shapes:
    """Gives equal asks the same shape. A shape is forgotten when no ask has it any more."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[Hashable, Shape] = WeakValueDictionary()

    def of(self, ask: Ask, gang_resources: Resources | None = None) -> Shape:
        key = (
            tuple(ask.resources.items()),
            tuple(ask.selector.items()),
            ask.required_node,
            tuple(gang_resources.items()) if gang_resources else None,
            ask.filter,
            ask.tags,
            ask.volumes,
        )
        if (shape := self._known.get(key)) is None:
            shape = self._known[key] = Shape(
                ask.resources,
                selector=ask.selector,
                required_node=ask.required_node,
                filter=ask.filter,
                tags=ask.tags,
                volumes=ask.volumes,
                gang_resources=gang_resources,
            )
        return shape

    def of_gang(self, gang: AskGang) -> Shape:
        resources = total(ask.resources for ask in gang.members)
        members = tuple(self.of(ask, resources) for ask in gang.members)
        shape = Shape(
            resources,
            members=members,
            same_label=gang.same,
            same_required=gang.same_required,
            prefers_even=gang.prefers_even,
        )
        key = (members, gang.same, gang.same_required, gang.prefers_even)
        return self._known.setdefault(key, shape)
