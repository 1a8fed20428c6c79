"""One sentence on why a class waits. A grant's trace carries it, and `why` builds on it."""

from itertools import islice

from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.pending.obstacles.builder import obstacle
from raykorn.actors.core.pending.obstacles.nodes import fits_now, node_obstacles
from raykorn.actors.core.pending.obstacles.quotas import quota_obstacles
from raykorn.actors.core.pending.records import EquivalenceClass
from raykorn.actors.core.policies.interface import Policies
from raykorn.protocol.views import NEVER, Obstacle, never_first

OBSTACLES_IN_A_SUMMARY = 3
CLASSES_EXPLAINED = 8  # by a review, from the front of the order
MAX_NODE_CHECKS = 20_000  # for one query; after them, the nodes are not described
NODE_CHECKS_IN_A_REVIEW = 2000


class Reasons:
    """It caches its answers, so it is valid only until the partition changes."""

    def __init__(self, policies: Policies) -> None:
        self._policies = policies
        self._summaries: dict[EquivalenceClass, str] = {}
        self._node_obstacles: dict[Shape, list[Obstacle]] = {}

    def summary(self, ask_class: EquivalenceClass) -> str:
        """The first check that the class fails: one that it always will, or else as in a pass."""
        if ask_class not in self._summaries:
            found = self._first_obstacles(ask_class)[:OBSTACLES_IN_A_SUMMARY]
            self._summaries[ask_class] = "; ".join(obstacle.text for obstacle in found)
        return self._summaries[ask_class]

    def record_waited_for(self) -> None:
        """Give the first few classes the sentence that their next grant will carry."""
        for ask_class in islice(self._policies.backlog.all_classes(), CLASSES_EXPLAINED):
            if self._node_checks() >= NODE_CHECKS_IN_A_REVIEW:
                return
            if not ask_class.is_explained:
                ask_class.blocker = (
                    ask_class.blocker or ask_class.blocking_quota() or ask_class.shape
                )
                ask_class.waited_for = self.summary(ask_class) or ask_class.waited_for
                ask_class.is_explained = True

    def _node_checks(self) -> int:
        return len(self._node_obstacles) * len(self._policies.state.nodes.by_name)

    def _first_obstacles(self, ask_class: EquivalenceClass) -> list[Obstacle]:
        on_nodes = self._on_nodes(ask_class.shape)
        if on_nodes and on_nodes[0].text.startswith(NEVER):
            return on_nodes
        if found := never_first(quota_obstacles(ask_class, apps=())):
            return found
        if blocked := self._policies.backlog.policy_obstacle(ask_class):
            return [blocked]
        if on_nodes:
            return on_nodes
        request = ask_class.first()
        return [one for policy in self._policies for one in policy.explain_ask(request, ask_class)]

    def _on_nodes(self, shape: Shape) -> list[Obstacle]:
        if shape not in self._node_obstacles and self._node_checks() >= MAX_NODE_CHECKS:
            lack = obstacle("room", "no node that it may use has enough free")
            self._node_obstacles[shape] = [] if fits_now(self._policies.state, shape) else [lack]
        elif shape not in self._node_obstacles:
            found = list(node_obstacles(self._policies.state, shape, with_holders=False))
            never = [obstacle for obstacle in found if obstacle.kind == "no-node"]
            by_node = [obstacle for obstacle in found if obstacle.kind != "no-node"]
            # A pod is told which of its constraints each node fails, as Kubernetes would tell it.
            is_pod = shape.filter and shape.filter.is_a_pods
            self._node_obstacles[shape] = (by_node if is_pod else never) or found
        return self._node_obstacles[shape]
