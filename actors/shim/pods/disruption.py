"""Tells the core of Kubernetes' disruption budgets. Each gives a tag to the pods that it covers."""

from collections.abc import Iterable

from raykorn.actors.shim.pods.inter_pod import InterPodRules
from raykorn.actors.shim.pods.selection import RuleTarget, Selection, selector
from raykorn.actors.shim.pods.state import State, Steps
from raykorn.protocol.kubernetes.objects import DisruptionBudget
from raykorn.protocol.messages import SetDisruptionBudget


class DisruptionBudgets:
    def __init__(self, state: State, rules: InterPodRules) -> None:
        self._state = state
        self._rules = rules
        self._sent: dict[str, SetDisruptionBudget] = {}  # by the budget's uid

    def apply(self, budget: DisruptionBudget, present: bool) -> Steps:
        uid = budget.metadata.uid
        covered = Selection(selector(budget.spec.selector), (budget.metadata.namespace,))
        target = RuleTarget((covered,), skips_terminating=True, budget=uid)
        old, new = self._sent.pop(uid, None), None
        yield from self._rules.set_targets(uid, [target] if present else [])
        if present:
            allowed = budget.status.disruptions_allowed
            new = self._sent[uid] = SetDisruptionBudget(target.tag, allowed)
        if old and not (new and new.tag == old.tag):
            self._state.core.send(SetDisruptionBudget(old.tag, None))
        if new and new != old:
            self._state.core.send(new)

    def snapshot(self) -> Iterable[SetDisruptionBudget]:
        return self._sent.values()
