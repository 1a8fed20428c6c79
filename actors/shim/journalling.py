"""The part of the shim's shell that is the same for jobs on Ray and for pods."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from raykorn.actors.runtime.actor import StateMachineActor
from raykorn.actors.runtime.state_machine import Effects
from raykorn.actors.shim.jobs.machine import Shim
from raykorn.actors.shim.pods.machine import PodShim
from raykorn.actors.store.journal import Journal
from raykorn.protocol.messages import SHIM

PRUNE_EVERY = 60.0

M = TypeVar("M", bound=Shim | PodShim)


class JournallingActor(StateMachineActor[M]):
    name = SHIM
    steps = ("tracing", "journal", "backend", "recovery", "links", "snapshot")
    _prune_at = 0.0

    async def start_journal(self) -> None:
        self.journal = Journal.open(self.setup.journal)
        self.life.own("journal", self.journal.close)

    async def start_backend(self) -> None:
        self.found: list[Any] = await self.open_backend()

    def commit(self, turn: Effects) -> None:
        # If this raises, the actor fails, and its successor starts from what the journal has.
        if changes := self.machine.take_changes():
            self.journal.commit(self.setup.epoch, changes)
        if self._prune_at <= time.monotonic() and self.journal.prune(self.setup.kept_jobs):
            self._prune_at = time.monotonic() + PRUNE_EVERY

    def do(self, request: Callable[[], object]) -> None:
        """Apply and commit a request that needs no peer."""
        self.require_serving()
        self.change(request)
        self.take_turn()
        self.require_serving()
