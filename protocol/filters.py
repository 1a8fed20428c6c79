"""Where an ask may run, as data that the core judges by itself.

Rules about other pods speak of *tags*: the shim works out which each pod carries, so the core
needs no pod's labels, and pods that differ only in labels that nobody selects share a shape.
"""

from collections.abc import Mapping

from msgspec import Struct

NODE_NAME = "metadata.name"  # as a requirement's key, or a topology in which each node is a domain
EVERYWHERE = "*"  # the topology with one domain
CORDON = "node.kubernetes.io/unschedulable"


class Part(Struct, frozen=True, array_like=True, gc=False):
    """The base of all parts of a filter. They are hashable, so equal filters share a shape."""


class Requirement(Part, frozen=True):
    """One of the `matchExpressions` of a Kubernetes selector."""

    key: str
    operator: str
    values: tuple[str, ...] = ()

    def admits(self, value: str | None) -> bool:
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists" | "DoesNotExist":
                return (value is None) == (self.operator == "DoesNotExist")
            case "Gt" | "Lt":
                try:
                    own, (bound,) = int(value or ""), map(int, self.values)
                except ValueError:
                    return False
                return own > bound if self.operator == "Gt" else own < bound
        return False


Terms = tuple[tuple[Requirement, ...], ...]  # a node must meet all requirements of some term


def meets(name: str, labels: Mapping[str, str], terms: Terms) -> bool:
    """Whether the node of this name and these labels meets the terms."""
    return any(
        all(r.admits(name if r.key == NODE_NAME else labels.get(r.key)) for r in term)
        for term in terms
    )


class Taint(Part, frozen=True):
    key: str
    value: str
    effect: str


class Toleration(Part, frozen=True):
    """An empty key or effect stands for any, and so does a value of None."""

    key: str
    value: str | None
    effect: str

    def covers(self, taint: Taint) -> bool:
        alike = self.key in ("", taint.key) and self.effect in ("", taint.effect)
        return alike and self.value in (None, taint.value)


class Preference(Part, frozen=True):
    """A node that meets all the requirements scores the weight, which may be negative."""

    weight: int
    term: tuple[Requirement, ...]


class VolumeUse(Part, frozen=True):
    """One volume, which counts against its node's limit for a pool, if the node has one.

    A pool is a CSI driver's attachments, or the storage that could serve some unbound claims.
    """

    pool: str
    name: str = ""  # only for a volume that pods may share; on one node, it then counts once


ATTACHMENTS = "attachments of "  # with a driver's name after it, the name of a pool


class Avoid(Part, frozen=True):
    """Pod anti-affinity: the pod may not go to a domain where a pod has the tag."""

    tag: str
    topology: str  # a node label; the nodes that share a value of it are a domain
    why: str  # how messages name this rule


class Near(Part, frozen=True):
    """Pod affinity: in each topology, the pod must go to a domain where a pod has the tag.

    If no pod has it yet, one that has the tag itself may go anywhere.
    """

    tag: str
    topologies: tuple[str, ...]


class Spread(Part, frozen=True):
    """A topology spread constraint over the pods that have the tag."""

    tag: str
    topology: str
    max_skew: int  # how many more such pods a domain may have than the emptiest
    min_domains: int  # with fewer domains than this, the emptiest counts as having none
    counts_itself: bool  # the pod has the tag
    within_affinity: bool  # domains are made only of nodes that match its affinity
    within_taints: bool  # domains are made only of nodes whose taints it tolerates


class NodeFilter(Part, frozen=True):
    tolerations: tuple[Toleration, ...] = ()
    affinity: Terms | None = None  # its node affinity
    volumes: tuple[Terms, ...] = ()  # the node affinity of each of its volumes
    avoid: tuple[Avoid, ...] = ()
    near: Near | None = None
    spread: tuple[Spread, ...] = ()
    storage: str = ""  # the pool for its unbound claims; a node needs a limit above zero for it
    preferred: tuple[Preference, ...] = ()  # these rule out no node
    # The rest are for a job's tasks.
    excluded: frozenset[str] = frozenset()  # the names of nodes that its user has ruled out
    avoided: str = ""  # a node on which its last attempt failed at once
    outlasts: float = 0.0  # it may run past this time, so nodes that drain by then are ruled out

    @property
    def is_a_pods(self) -> bool:
        return not (self.excluded or self.avoided or self.outlasts)
