"""The Ray actor around the pod shim's state machine."""

import time
from contextlib import closing
from typing import NoReturn

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.shim.journalling import JournallingActor
from raykorn.actors.shim.pods.machine import PodShim
from raykorn.actors.store.journal import Journal
from raykorn.protocol.actor_calls import Closing, ConfigProblem, ShimCalls
from raykorn.protocol.controls import Control, ControlResult, DrainRequest, Update
from raykorn.protocol.errors import BadInput, Unavailable
from raykorn.protocol.jobs import Requester, Spec
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.views import AuditSnapshot, BudgetView

STANDING_BY = "standing by for the Lease"


class PodShimActor(JournallingActor[PodShim], ShimCalls):
    async def start_recovery(self) -> None:
        self.machine = await in_thread(self._load)
        for event in self.backend_state:
            self.machine.on_event(event, time.time())
        self.backend_state = []

    def _load(self) -> PodShim:
        """This reads a record for every pod, so it has a thread and a connection of its own."""
        with closing(Journal.open(self.setup.journal, writable=False)) as journal:
            setup, recorded_use = self.setup, self.journal
            return PodShim(
                setup.epoch, journal.load(), setup.scheduler_name, time.time(), recorded_use
            )

    def status_detail(self) -> str:
        return STANDING_BY if self.loop.is_running and not self.machine.leading else ""

    def config_problem(self) -> ConfigProblem | None:
        return self.machine.configuration.problem if self.loop.is_running else None

    async def submit(self, request: str, spec: Spec, owner: Requester, by: Requester) -> NoReturn:
        raise BadInput("this scheduler binds pods; create them with kubectl")

    async def delete_submission(self, job: int) -> NoReturn:
        raise BadInput("this scheduler binds pods, and has no Ray jobs")

    async def reload(self, config: PartitionConfig, text: str, user: str) -> NoReturn:
        raise BadInput("on Kubernetes, queues.yaml is changed in the ConfigMap yunikorn-configs")

    async def drain(self, request: DrainRequest) -> NoReturn:
        raise BadInput("on Kubernetes, use `kubectl cordon` and `kubectl uncordon`")

    async def update(self, update: Update) -> NoReturn:
        raise BadInput("this scheduler binds pods; change them with kubectl")

    async def cancel(self, job: int, reason: str) -> NoReturn:
        raise BadInput("this scheduler binds pods, and has no interactive jobs")

    async def control(self, control: Control) -> list[ControlResult]:
        if control.action != "cancel":
            raise BadInput(f"this scheduler binds pods, and cannot {control.action} them")

        def cancel() -> None:
            for target in control.targets:
                self.machine.cancel(target.job, target.task, control.user)

        self.apply_and_commit(cancel)
        return [ControlResult(True) for _ in control.targets]

    async def budgets(self, queues: list[str]) -> dict[str, list[BudgetView]]:
        self.require_serving()
        return self.machine.recorder.budgets.views(queues, time.time())

    async def close(self, stop_tasks: bool) -> Closing:
        """Bound pods stay. Returns how many binds are still under way."""
        self.apply_and_commit(self.machine.pause)
        return Closing(self.machine.pause() if stop_tasks else 0, longest_grace=0.0)

    async def audit_snapshot(self) -> AuditSnapshot:
        self.require_running()
        if not self.machine.leading:
            raise Unavailable(f"this instance is {STANDING_BY}")
        return self.machine.audit_snapshot()
