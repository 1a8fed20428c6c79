import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from raykorn.actors.peer import Turn
from raykorn.actors.shell import PeerActor, Setup
from raykorn.actors.shim.configuration import Offer
from raykorn.actors.shim.jobs import Receipt
from raykorn.actors.shim.journal import Journal
from raykorn.actors.shim.machine import Shim
from raykorn.protocol.errors import Unavailable
from raykorn.protocol.jobs import Spec
from raykorn.protocol.messages import SHIM
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.views import Books

CORE_PATIENCE = 25.0
PRUNE_EVERY = 60.0


class ShimActor(PeerActor[Shim]):
    name = SHIM
    steps = ("tracing", "journal", "backend", "recovery", "links", "snapshot")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._answers: dict[str, list[list[object]]] = defaultdict(list)  # by ticket
        self._prune_at = 0.0

    async def start_journal(self) -> None:
        self._journal = Journal.open(self.setup.journal)
        self.life.own("journal", self._journal.close)

    async def start_backend(self) -> None:
        self._nodes = await self.open_backend()

    async def start_recovery(self) -> None:
        journal, traceparent = self._journal, self.tracer.traceparent
        self.machine = Shim(
            self.setup.epoch, journal.load(), journal, self._nodes, traceparent, time.time()
        )

    def commit(self, turn: Turn) -> None:
        # If this raises, the actor fails, and its successor starts from what the journal has.
        if changes := self.machine.take_changes():
            self._journal.commit(self.setup.epoch, changes)
        for ticket, answer in self.machine.take_replies():
            for mailbox in self._answers.pop(ticket, ()):
                mailbox.append(answer)
        if self._prune_at <= time.monotonic() and self._journal.prune(self.setup.kept_jobs):
            self._prune_at = time.monotonic() + PRUNE_EVERY

    async def submit(self, request: str, spec: Spec, user: str, groups: list[str]) -> Receipt:
        self.require_running()
        try:
            async with asyncio.timeout(CORE_PATIENCE):
                await self.until(lambda: not self.machine.state.core.congested)
                receipt: Receipt = await self._ask(
                    request, lambda: self.machine.submit(request, spec, user, groups, time.time())
                )
                return receipt
        except TimeoutError:
            error = Unavailable("the core did not answer in time, so the job was not submitted")
            self.change(lambda: self.machine.withdraw(request, error, time.time()))
            self.wake()
            raise error from None

    async def cancel(self, job: int, index: int | None, reason: str) -> None:
        self._do(lambda: self.machine.cancel(job, index, reason, time.time()))

    async def reload(self, config: PartitionConfig, text: str) -> list[str]:
        """Returns what changed."""
        self.require_running()
        offer = Offer(uuid.uuid4().hex, config, text)
        changes: list[str] = await self._ask(offer.ticket, lambda: self.machine.reload(offer))
        return changes

    async def drain(self, node: str, drained: bool) -> None:
        self.require_running()
        ticket = uuid.uuid4().hex
        await self._ask(ticket, lambda: self.machine.drain(ticket, node, drained))

    async def close(self, stop_tasks: bool) -> tuple[int, float]:
        """Returns how many tasks still run, and the longest grace among them."""
        self._do(lambda: self.machine.close(stop_tasks, time.time()))
        graces = [self.machine.state.jobs[task.job].spec.grace for task in self.machine.busy()]
        return len(graces), max(graces, default=0.0)

    async def books(self) -> Books:
        self.require_running()
        return self.machine.books()

    def _do(self, request: Callable[[], None]) -> None:
        """Apply and commit a request that needs no peer."""
        self.require_serving()
        self.change(request)
        self.take_turn()
        self.require_serving()

    async def _ask(self, ticket: str, request: Callable[[], None]) -> Any:
        mailbox: list[object] = []
        self._answers[ticket].append(mailbox)
        self.change(request)
        self.wake()
        await self.until(lambda: bool(mailbox))
        if isinstance(mailbox[0], Exception):
            raise mailbox[0]
        return mailbox[0]
