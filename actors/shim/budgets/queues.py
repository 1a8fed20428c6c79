"""Which budgets a configuration gives to each queue, dynamic ones included."""

from collections.abc import Iterator
from typing import NamedTuple

from raykorn.actors.store.usage import Step
from raykorn.protocol.queues.config import PartitionConfig, parent_path, path_and_ancestors
from raykorn.protocol.queues.properties import QueueProperties, resolve_properties, resolve_tree

Period = float | None  # a sliding time, or None for the calendar month


class Budget(NamedTuple):
    queue: str
    resource: str
    seconds: float  # of one whole GPU or CPU
    period: Period


def has_budgets(config: PartitionConfig) -> bool:
    """A quick test, which parses nothing."""
    parts = (part for queue in config.queues for part in (queue, queue.template) if part)
    return any(name.startswith("raykorn.budget.") for part in parts for name in part.properties)


class QueueBudgets:
    def __init__(self, config: PartitionConfig) -> None:
        self._properties = resolve_tree(config)
        self._for_children: dict[str, QueueProperties] = {}  # of a dynamic leaf below each
        self._binding: dict[str, list[Budget]] = {}  # by each leaf that was asked about
        templates: dict[str, dict[str, str]] = {}
        for queue in config.queues:
            parent = parent_path(queue.path)
            template = queue.template.properties if queue.template else templates.get(parent, {})
            templates[queue.path] = template
            if not queue.leaf:
                own = self._properties[queue.path]
                self._for_children[queue.path] = resolve_properties(template, own)
        everywhere = (*self._properties.values(), *self._for_children.values())
        self.periods = list(dict.fromkeys(one.budget_period for one in everywhere if one.budgets))

    def own(self, leaf: str) -> list[Budget]:
        """A queue that is not configured is taken to be a dynamic leaf."""
        properties, above = self._properties.get(leaf), leaf
        while properties is None and (above := parent_path(above)):
            properties = self._for_children.get(above)
        if properties is None:
            return []
        period = properties.budget_period
        return [Budget(leaf, name, most, period) for name, most in properties.budgets.items()]

    def binding(self, leaf: str) -> list[Budget]:
        """Its own, and those of the queues above it."""
        if leaf not in self._binding:
            above = (path for path in path_and_ancestors(leaf)[:-1] if path in self._properties)
            self._binding[leaf] = [one for path in (*above, leaf) for one in self.own(path)]
        return self._binding[leaf]

    def by_budget(self, period: Period, history: list[Step]) -> dict[Budget, list[Step]]:
        """The steps that count against each budget that has this period."""
        found: dict[Budget, list[Step]] = {}
        for step in history:
            for budget in self.binding(step.queue):
                if (budget.period, budget.resource) == (period, step.resource):
                    found.setdefault(budget, []).append(step)
        return found

    def configured(self, period: Period) -> Iterator[Budget]:
        return (one for path in self._properties for one in self.own(path) if one.period == period)

    def seen(self, period: Period) -> Iterator[Budget]:
        """Those that bind any leaf that was asked about. One of zero is spent with no use."""
        return (one for found in self._binding.values() for one in found if one.period == period)
