"""Tracks one actor's placement groups: the shim's for tasks, or the manager's for gangs."""

from raykorn.protocol.backend import (
    Command,
    CreatePlacementGroup,
    ListPlacementGroups,
    PlacementGroupsListed,
    RemovePlacementGroup,
)
from raykorn.protocol.resources import Resources, show
from raykorn.protocol.units import show_duration

RESERVE_TIMEOUT = 10.0  # if a group is not ready by then, its task asks the core again
RECONCILE_EVERY = 30.0  # how often the backend's groups are listed, to find orphans and losses


def reserve_timeout(parts: int) -> float:
    """Placeholders and bundles are created or probed one after another, so many get more time."""
    return RESERVE_TIMEOUT + 0.05 * parts


def describe_timeout(resources: Resources, nodes: list[str], timeout: float) -> str:
    """Tell the user that a placement group, with a bundle on each of the nodes, was not ready."""
    what, names = show(resources), list(dict.fromkeys(nodes))
    if len(nodes) > 1:
        what = f"{len(nodes)} bundles of {what}"
    where = f"node {names[0]}" if len(names) == 1 else f"{len(names)} nodes"
    return f"Ray did not reserve {what} on {where} within {show_duration(timeout)}"


class PlacementGroups:
    """The groups that an actor wants to exist. It removes the others that it finds.

    Ids only grow, and a group that has been given up is never wanted again. So a group is an orphan
    if it is not wanted and its id is at most `last_id`. An incarnation that has been replaced has a
    lower `last_id` than its successor's new groups, and so cannot mistake them for orphans.
    """

    def __init__(self, commands: list[Command], last_id: int) -> None:
        self._commands = commands  # for the backend, gathered for the next turn
        self.last_id = last_id  # the highest placement group id that this incarnation knows of
        self.wanted: dict[int, bool] = {}  # by id: whether the backend has reported it ready
        self.reconcile_at = 0.0  # when to list the backend's groups next

    def create(self, command: CreatePlacementGroup) -> None:
        self.adopt(command.id, ready=False)
        self._commands.append(command)

    def adopt(self, id: int, ready: bool) -> None:
        self.wanted[id] = ready
        self.last_id = max(self.last_id, id)

    def mark_ready(self, id: int) -> bool:
        """Returns False for a report that is a repeat, or is about a group that was given up."""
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
        """Remove the orphans. Returns the wanted groups that were ready and no longer are."""
        found = listed.placement_groups
        for id in found:
            if id <= self.last_id and id not in self.wanted:
                self.remove(id)
        return [id for id, was_ready in self.wanted.items() if was_ready and not found.get(id)]
