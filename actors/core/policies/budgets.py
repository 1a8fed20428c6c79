"""`raykorn.budget.*`: what needs a resource whose budget is spent does not start.

The shim does the counting, in `actors/shim/budgets/`, and says which budgets are spent.
"""

from typing_extensions import Self

from raykorn.actors.core.pending.obstacles.builder import obstacle
from raykorn.actors.core.pending.records import EquivalenceClass
from raykorn.actors.core.policies.interface import Policies, Policy
from raykorn.protocol.messages import Message, SpentBudget, SpentBudgets
from raykorn.protocol.views import Obstacle


class Budgets(Policy):
    releases_unblock = False

    def __init__(self, policies: Policies) -> None:
        super().__init__(policies)
        self._spent: dict[tuple[str, str], SpentBudget] = {}  # by queue and resource
        self._is_estimate = False  # there is no shim, so each is taken to renew when it is due to

    def restore(self, message: Message) -> None:
        if isinstance(message, SpentBudgets):
            self._spent = {(one.queue, one.resource): one for one in message.budgets}
            self.backlog.recheck_policy_blocks()

    def blocks(self, ask_class: EquivalenceClass) -> Obstacle | None:
        if self._spent:
            for queue in ask_class.leaf.chain:
                for name, _ in ask_class.amounts:
                    if spent := self._spent.get((queue.path, name)):
                        return obstacle("budget", spent.text)
        return None

    def copy_from(self, original: Self) -> None:
        self._spent, self._is_estimate = original._spent, True

    def next_wake(self) -> float | None:
        if not self._is_estimate:
            return None
        return min((one.renews for one in self._spent.values() if one.renews), default=None)

    def advance(self) -> None:
        if self._is_estimate:
            now, spent = self.state.now, self._spent.values()
            self.restore(SpentBudgets([one for one in spent if not one.renews or one.renews > now]))
