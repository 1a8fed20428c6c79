"""What the shim's two actors, for jobs and for pods, have in common: the journal."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.runtime.machine_actor import StateMachineActor
from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.actors.shim import restart_spans
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Changes
from raykorn.protocol.actor_calls import Restart
from raykorn.protocol.messages import SHIM
from raykorn.tracing.spans import SpanRecord

PRUNE_EVERY = 60.0
# A restart's spans are recorded at this pace, so that they do not crowd others out of the export.
RESTART_SPANS_AT_ONCE, RESTART_SPANS_EVERY = 1000, 0.5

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

    def finish_turn(self) -> None:
        super().finish_turn()
        if self._prune_at <= time.monotonic() and self.journal.prune(self.setup.kept_jobs):
            self._prune_at = time.monotonic() + PRUNE_EVERY

    async def trace_restart(self, restart: Restart) -> None:
        def read() -> list[SpanRecord]:
            journal = Journal.open(self.setup.journal, writable=False)
            with closing(journal), journal.snapshot():
                spans = restart_spans.spans_of(journal, restart)
                if restart.actor == SHIM:
                    spans += restart_spans.of_unanswered(journal, self.setup.spans, restart)
                return spans

        self.require_running()
        spans = await in_thread(read)
        for first in range(0, len(spans), RESTART_SPANS_AT_ONCE):
            await asyncio.sleep(RESTART_SPANS_EVERY if first else 0)
            self.require_running()
            self.tracer.record(spans[first : first + RESTART_SPANS_AT_ONCE])

    def apply_and_commit(self, request: Callable[[], object]) -> None:
        """Apply a request that needs no answer from another actor, and commit it at once."""
        self.require_serving()
        self.loop.on_request(request)
        self.loop.take_turn()
        self.require_serving()
