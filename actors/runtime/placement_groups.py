"""One owner's reservations on the backend: the shim's for tasks, the manager's for gangs."""

from raykorn.protocol.backend import (
    Command,
    CreatePlacementGroup,
    ListPlacementGroups,
    PlacementGroupsListed,
    RemovePlacementGroup,
)

PENDING_LIMIT = 10.0  # after this, the ask goes back to the core
RECONCILE_EVERY = 30.0


def reserve_timeout(parts: int) -> float:
    """Placeholders and bundles are made or probed one after another, so many get longer."""
    return PENDING_LIMIT + 0.05 * parts


class PlacementGroups:
    """Ids only grow, and one that is given up is never wanted again.

    So whatever exists up to the `horizon` and is not wanted is an orphan, and even an incarnation
    that has been replaced cannot remove what its successor needs.
    """

    def __init__(self, commands: list[Command], horizon: int) -> None:
        self._commands = commands
        self.horizon = horizon
        self.wanted: dict[int, bool] = {}  # id: whether it has held its room
        self.reconcile_at = 0.0

    def make(self, order: CreatePlacementGroup) -> None:
        self.adopt(order.id, ready=False)
        self._commands.append(order)

    def adopt(self, id: int, ready: bool) -> None:
        self.wanted[id] = ready
        self.horizon = max(self.horizon, id)

    def confirm(self, id: int) -> bool:
        """Returns whether this is the news that we were waiting for."""
        if self.wanted.get(id) is not False:
            return False
        self.wanted[id] = True
        return True

    def remove(self, id: int) -> None:
        self.wanted.pop(id, None)
        self._commands.append(RemovePlacementGroup(id))

    def advance(self, now: float) -> None:
        if self.reconcile_at <= now:
            self.reconcile_at = now + RECONCILE_EVERY
            self._commands.append(ListPlacementGroups())

    def reconcile(self, listed: PlacementGroupsListed) -> list[int]:
        """Remove the orphans. Returns those of ours that no longer hold their room."""
        for id in listed.placement_groups:
            if id <= self.horizon and id not in self.wanted:
                self.remove(id)
        return [
            id for id, held in self.wanted.items() if held and not listed.placement_groups.get(id)
        ]
