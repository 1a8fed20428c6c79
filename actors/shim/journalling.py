"""What the shim's two actors, for jobs and for pods, have in common: the journal."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from raykorn.actors.runtime.machine_actor import StateMachineActor
from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Changes
from raykorn.protocol.messages import SHIM
from raykorn.tracing.spans import SpanRecord

PRUNE_EVERY = 60.0

M = TypeVar("M", bound=StateMachine)


class JournallingActor(StateMachineActor[M]):
    name = SHIM
    steps = ("tracing", "journal", "backend", "recovery", "links", "snapshot")
    _prune_at = 0.0  # when old jobs are next deleted from the journal, on the monotonic clock

    async def start_journal(self) -> None:
        self.journal = Journal.open(self.setup.journal)
        self.lifecycle.own("journal", self.journal.close)

    async def start_backend(self) -> None:
        # The nodes on Ray, or the first events on Kubernetes. Recovery starts from these.
        self.backend_state: list[Any] = await self.open_backend()

    def commit(self, changes: Changes) -> None:
        # If this raises, the actor fails, and its successor starts from what the journal has.
        self.journal.commit(self.setup.epoch, changes)

    def finish_turn(self, spans: list[SpanRecord]) -> None:
        super().finish_turn(spans)
        if self._prune_at <= time.monotonic() and self.journal.prune(self.setup.kept_jobs):
            self._prune_at = time.monotonic() + PRUNE_EVERY

    def apply_and_commit(self, request: Callable[[], object]) -> None:
        """Apply a request that needs no answer from another actor, and commit it at once."""
        self.require_serving()
        self.loop.on_request(request)
        self.loop.take_turn()
        self.require_serving()
