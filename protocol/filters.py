"""Where an ask may run, as data that the core judges by itself.

Rules about neighbours speak of *tags*: the shim works out which each pod carries, so the core
needs no pod's labels, and pods that differ only in labels that nobody selects share a shape.
"""

from msgspec import Struct

NODE_NAME = "metadata.name"  # as a requirement's key, or a topology in which each node is a domain
EVERYWHERE = "*"  # the topology with one domain
CORDON = "node.kubernetes.io/unschedulable"


class Part(Struct, frozen=True, array_like=True, gc=False):
    pass


class Requirement(Part, frozen=True):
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


Terms = tuple[tuple[Requirement, ...], ...]  # any one term, in all its requirements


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


class Avoid(Part, frozen=True):
    """No domain that has the tag."""

    tag: str
    topology: str
    why: str


class Near(Part, frozen=True):
    """In each topology, a domain that has the tag. One that carries it may be the first."""

    tag: str
    topologies: tuple[str, ...]


class Spread(Part, frozen=True):
    tag: str
    topology: str
    max_skew: int
    min_domains: int
    counts_itself: bool
    within_affinity: bool  # domains are made only of nodes that match its affinity
    within_taints: bool


class NodeFilter(Part, frozen=True):
    tolerations: tuple[Toleration, ...] = ()
    affinity: Terms | None = None
    volumes: tuple[Terms, ...] = ()
    avoid: tuple[Avoid, ...] = ()
    near: Near | None = None
    spread: tuple[Spread, ...] = ()
