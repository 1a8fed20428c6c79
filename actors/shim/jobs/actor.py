"""The Ray actor around the shim's state machine."""

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from raykorn.actors.runtime.actor import Setup
from raykorn.actors.runtime.timeouts import async_timeout
from raykorn.actors.shim.jobs.configuration import ReloadRequest
from raykorn.actors.shim.jobs.machine import Shim
from raykorn.actors.shim.journalling import JournallingActor
from raykorn.protocol.actor_calls import Closing, Receipt, ShimCalls
from raykorn.protocol.controls import Control, ControlResult, DrainRequest, Update
from raykorn.protocol.errors import Unavailable
from raykorn.protocol.jobs import Requester, Spec
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.views import AuditSnapshot, BudgetView

SUBMIT_TIMEOUT = 25.0  # how long a submission waits for the core to accept or reject it


class ShimActor(JournallingActor[Shim], ShimCalls):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # By ticket: a list for each caller that waits, to which `reply` appends the answer.
        self._answers: dict[str, list[list[object]]] = defaultdict(list)

    async def start_recovery(self) -> None:
        journal, traceparent = self.journal, self.tracer.traceparent
        setup, nodes = self.setup, self.backend_state
        self.machine = Shim(
            setup.epoch, journal, nodes, traceparent, time.time(), setup.drains_bad_nodes
        )
        for _ in self.machine.recover(setup.spans_were_lost):
            await asyncio.sleep(0)

    def reply(self, ticket: str, answer: object) -> None:
        for mailbox in self._answers.pop(ticket, ()):
            mailbox.append(answer)

    async def submit(self, request: str, spec: Spec, owner: Requester, by: Requester) -> Receipt:
        self.require_running()

        def may_go() -> bool:
            """A repeat waits for the first, so that the two can be compared."""
            return not (
                self.machine.state.core.congested or self.machine.jobs.is_admitting(request)
            )

        try:
            async with async_timeout(SUBMIT_TIMEOUT):
                while not may_go():  # another that waited may have gone first
                    await self.until(may_go)
                receipt: Receipt = await self._call(
                    request, lambda: self.machine.submit(request, spec, owner, time.time(), by)
                )
                return receipt
        except asyncio.TimeoutError:
            error = Unavailable("the core did not answer in time, so the job was not submitted")
            self.loop.on_request(lambda: self.machine.withdraw(request, error, time.time()))
            raise error from None

    async def control(self, control: Control) -> list[ControlResult]:
        results: list[ControlResult] = []
        self.apply_and_commit(lambda: results.extend(self.machine.control(control, time.time())))
        return results

    async def update(self, update: Update) -> list[str]:
        self.require_running()
        ticket = uuid.uuid4().hex
        changes: list[str] = await self._call(
            ticket, lambda: self.machine.update(ticket, update, time.time())
        )
        return changes

    async def cancel(self, job: int, reason: str) -> None:
        self.apply_and_commit(lambda: self.machine.cancel(job, None, reason, time.time()))

    async def budgets(self, queues: list[str]) -> dict[str, list[BudgetView]]:
        self.require_serving()
        return self.machine.state.budgets.views(queues, time.time())

    async def delete_submission(self, job: int) -> None:
        self.apply_and_commit(lambda: self.machine.delete_submission(job))

    async def reload(self, config: PartitionConfig, text: str, user: str) -> list[str]:
        self.require_running()
        request = ReloadRequest(uuid.uuid4().hex, config, text, user)
        changes: list[str] = await self._call(request.ticket, lambda: self.machine.reload(request))
        return changes

    async def drain(self, request: DrainRequest) -> None:
        self.require_running()
        ticket = uuid.uuid4().hex
        await self._call(ticket, lambda: self.machine.drain(ticket, request, time.time()))

    async def close(self, stop_tasks: bool) -> Closing:
        self.apply_and_commit(lambda: self.machine.close(stop_tasks, time.time()))
        jobs = self.machine.state.jobs
        graces = [jobs[task.job].spec.grace for task in self.machine.tasks_on_nodes()]
        return Closing(len(graces), max(graces, default=0.0))

    async def audit_snapshot(self) -> AuditSnapshot:
        self.require_running()
        return self.machine.audit_snapshot()

    async def _call(self, ticket: str, request: Callable[[], None]) -> Any:
        """Apply a request, and wait for the machine to reply under its ticket."""
        mailbox: list[object] = []
        self._answers[ticket].append(mailbox)
        self.loop.on_request(request)
        await self.until(lambda: bool(mailbox))
        if isinstance(mailbox[0], Exception):
            raise mailbox[0]
        return mailbox[0]
