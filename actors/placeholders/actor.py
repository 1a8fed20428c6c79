"""The Ray actors around the placeholder manager's state machines, for Ray and for Kubernetes."""

import time

from raykorn.actors.placeholders.machine import PlaceholderManager
from raykorn.actors.placeholders.pods import PlaceholderPods
from raykorn.actors.runtime.machine_actor import StateMachineActor
from raykorn.protocol.actor_calls import AuditCalls
from raykorn.protocol.messages import PLACEHOLDERS
from raykorn.protocol.views import AuditSnapshot


class PlaceholderActor(StateMachineActor[PlaceholderManager], AuditCalls):
    name = PLACEHOLDERS
    steps = ("tracing", "backend", "links", "snapshot")

    async def start_backend(self) -> None:
        self.machine = PlaceholderManager(self.setup.epoch)
        await self.open_backend()

    async def audit_snapshot(self) -> AuditSnapshot:
        self.require_running()
        return self.machine.audit_snapshot()


class PlaceholderPodsActor(StateMachineActor[PlaceholderPods], AuditCalls):
    name, steps = PlaceholderActor.name, PlaceholderActor.steps

    async def start_backend(self) -> None:
        self.machine = PlaceholderPods(self.setup.epoch)
        for event in await self.open_backend():
            self.machine.on_event(event, time.time())

    async def audit_snapshot(self) -> AuditSnapshot:
        self.require_running()
        return self.machine.audit_snapshot()
