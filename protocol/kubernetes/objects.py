"""The fields of Kubernetes' objects that scheduling needs. The rest are never decoded."""

from datetime import datetime
from typing import Any

from msgspec import Struct, field

Quantities = dict[str, str]
Labels = dict[str, str]


class Part(Struct, rename="camel", gc=False):
    """Any part of an object. Fields mean what Kubernetes' API reference says they do."""


class Metadata(Part):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: Labels = {}
    annotations: Labels = {}
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    owner_references: list[dict[str, Any]] = []


class Object(Part):
    metadata: Metadata

    @property
    def path(self) -> str:
        """Its namespace/name or, if it has no namespace, its name."""
        return f"{self.metadata.namespace}/{self.metadata.name}".removeprefix("/")


class Expression(Part):
    key: str
    operator: str
    values: list[str] = []


class LabelSelector(Part):
    match_labels: Labels = {}
    match_expressions: list[Expression] = []


class NodeTerm(Part):
    match_expressions: list[Expression] = []
    match_fields: list[Expression] = []


class NodeSelector(Part):
    node_selector_terms: list[NodeTerm] | None = None


class PodTerm(Part):
    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: list[str] = []
    namespace_selector: LabelSelector | None = None


_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class PreferredTerm(Part):
    weight: int = 0
    preference: NodeTerm = field(default_factory=NodeTerm)


class NodeAffinity(Part):
    required: NodeSelector | None = field(default=None, name=_REQUIRED)
    preferred: list[PreferredTerm] = field(default_factory=list, name=_PREFERRED)


class PodAffinity(Part):
    required: list[PodTerm] = field(default_factory=list, name=_REQUIRED)


class Affinity(Part):
    node_affinity: NodeAffinity = field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = field(default_factory=PodAffinity)


class SpreadConstraint(Part):
    max_skew: int
    topology_key: str
    when_unsatisfiable: str
    label_selector: LabelSelector | None = None
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"
    match_label_keys: list[str] = []


class Taint(Part):
    """A taint or a toleration, which have nearly the same fields."""

    key: str = ""
    value: str = ""
    effect: str = ""
    operator: str = "Equal"


class Port(Part):
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = "TCP"


class ResourceRequirements(Part):
    requests: Quantities = {}


class Container(Part):
    """A container's spec or its status."""

    name: str = ""
    image: str = ""
    resources: ResourceRequirements | None = None
    allocated_resources: Quantities = {}
    ports: list[Port] = []
    restart_policy: str = ""


class PodSpec(Part):
    containers: list[Container] = []
    init_containers: list[Container] = []
    resources: ResourceRequirements | None = None
    overhead: Quantities = {}
    node_name: str = ""
    scheduler_name: str = ""
    node_selector: Labels = {}
    affinity: Affinity | None = None
    tolerations: list[Taint] = []
    topology_spread_constraints: list[SpreadConstraint] = []
    volumes: list[dict[str, Any]] = []
    resource_claims: list[Any] = []
    scheduling_gates: list[Any] = []
    priority: int = 0
    priority_class_name: str = ""
    preemption_policy: str = ""
    image_pull_secrets: list[Any] = []


class Condition(Part):
    type: str
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class PodStatus(Part):
    phase: str = ""
    reason: str = ""
    message: str = ""
    conditions: list[Condition] = []
    container_statuses: list[Container] = []
    init_container_statuses: list[Container] = []


class Pod(Object):
    spec: PodSpec
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def created(self) -> float:
        moment = self.metadata.creation_timestamp
        return moment.timestamp() if moment else 0.0

    @property
    def bound_at(self) -> float | None:
        """None if it is not bound, or was created with its node already named."""
        scheduled = self.condition("PodScheduled")
        moment = scheduled.last_transition_time if scheduled.status == "True" else None
        return max(moment.timestamp(), self.created) if moment else None

    @property
    def last_change(self) -> float:
        """Of any of its conditions. For a pod that has finished, that is when it did."""
        moments = (one.last_transition_time for one in self.status.conditions)
        return max([self.created, *(moment.timestamp() for moment in moments if moment)])

    @property
    def is_terminated(self) -> bool:
        """It has finished, or is being deleted before it was bound, so it needs no resources."""
        withdrawn = self.metadata.deletion_timestamp is not None and not self.spec.node_name
        return withdrawn or self.status.phase in ("Succeeded", "Failed")

    def condition(self, kind: str) -> Condition:
        """The condition of this type, or an empty one."""
        return next((c for c in self.status.conditions if c.type == kind), Condition(kind))


class NodeSpec(Part):
    unschedulable: bool = False
    taints: list[Taint] = []


class NodeStatus(Part):
    allocatable: Quantities = {}


class Node(Object):
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)


class Namespace(Object):
    pass


class PriorityClass(Object):
    pass


class BudgetSpec(Part):
    selector: LabelSelector | None = None


class BudgetStatus(Part):
    disruptions_allowed: int = 0


class DisruptionBudget(Object):
    spec: BudgetSpec = field(default_factory=BudgetSpec)
    status: BudgetStatus = field(default_factory=BudgetStatus)


class ConfigMap(Object):
    data: dict[str, str] = {}
    binary_data: dict[str, bytes] = {}
