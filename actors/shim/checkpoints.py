"""What the core's policies have saved. The shim journals it, and gives it to each new core."""

from raykorn.actors.store.records import Changes
from raykorn.protocol import messages as m


class Checkpoints:
    def __init__(self, journalled: Changes) -> None:
        self._usage = m.UsageCheckpoint(journalled.past)
        self._runtimes = {one.user: one for one in journalled.runtimes}  # the oldest first
        self._unsaved = Changes()

    def add(self, checkpoint: m.UsageCheckpoint | m.RuntimeCheckpoint) -> None:
        if isinstance(checkpoint, m.UsageCheckpoint):
            self._usage, self._unsaved.past = checkpoint, checkpoint.past
            return
        self._unsaved.runtimes.append(checkpoint)
        self._runtimes.pop(checkpoint.user, None)
        if checkpoint.averages:
            self._runtimes[checkpoint.user] = checkpoint

    def for_snapshot(self) -> list[m.Message]:
        return [self._usage, *self._runtimes.values()]

    def move_unsaved_to(self, changes: Changes) -> None:
        unsaved = self._unsaved
        changes.past, changes.runtimes = unsaved.past, unsaved.runtimes
        unsaved.past, unsaved.runtimes = [], []
