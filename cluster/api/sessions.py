"""What the API does with interactive sessions. Their state is on the nodes, and none is here.

In the API, a task's own session is named by its attempt's number, and an `exec` by that number and
a suffix. Whoever may see and cancel a job may use its sessions, as far as `isolation` allows.
"""

import asyncio
import hashlib
import time
from contextlib import suppress
from typing import Any, Literal, cast

from raykorn.actors.store.records import AdminEntry, Job, Stage, Task
from raykorn.cluster.api import isolation
from raykorn.cluster.api.controls import CONTROL_TIMEOUT
from raykorn.cluster.api.jobs import Jobs
from raykorn.cluster.api.service import Service
from raykorn.cluster.node.runner.folder import PROTOCOL
from raykorn.protocol import runner as wire
from raykorn.protocol.errors import BadInput, NotFound, Unavailable, quote
from raykorn.protocol.jobs import CLIENT_GONE, task_id

Action = Literal["exec", "read", "write", "await-reader", "resize", "renew", "close"]


class Sessions:
    """The sessions, as one caller may use them in one request."""

    def __init__(self, service: Service, jobs: Jobs) -> None:
        self._service = service
        self._jobs = jobs

    async def start_exec(self, id: str, request: str, command: wire.Exec) -> tuple[str, str]:
        """Returns the task's id and the session's name. `request` is an idempotency key."""
        job, index = await self._find(id)
        task = self._first_running(job) if index is None else self._jobs.task(job, index)
        if task and task.pod:
            namespace, pod = task.pod.split("/")
            raise BadInput(f"a pod's kubelet does this: kubectl exec -n {namespace} {pod} -- ...")
        name = job.id if index is None else task_id(job.id, index)
        if task is None or task.started is None or task.stage in (Stage.ENDED, Stage.DONE):
            raise BadInput(f"{name} is not running")
        session = f"{task.attempt}-{hashlib.sha256(request.encode()).hexdigest()[:16]}"
        if (user := self._jobs.requester.user) != job.user:
            entry = AdminEntry(time.time(), user, "exec", task.id, f"{job.user}'s job")
            await self._service.log_admin(entry)
        if await self._ask(task, session, "exec", exec=command) is None:
            raise BadInput(f"{name} is not running")
        return task.id, session

    async def ask(self, id: str, name: str, action: Action, **fields: Any) -> wire.SessionState:
        job, index = await self._find(id)
        task = self._jobs.task(job, index or 0)
        if task and (state := await self._ask(task, name, action, **fields)):
            return state
        raise NotFound(f"{task_id(job.id, index or 0)} has no session {quote(name)}")

    async def keep_exec(self, id: str, name: str, wait: float) -> None:
        await self.ask(id, name, "renew")
        await asyncio.sleep(wait)

    async def interactive_job(self, id: str) -> Job:
        job, _ = await self._find(id)
        if not (job.spec.pty or job.spec.input):
            raise BadInput(f"{job.id} has neither a terminal nor piped input")
        return job

    async def keep_job(self, job: Job, wait: float) -> bool:
        """Renew its first task's lease, and wait for its end. Returns whether it is unfinished."""
        with suppress(Unavailable):
            await self._ask_own(job, "renew")
        await self._service.endings.wait(job.number, None, wait)
        return not self._service.journal.ended([(job.number, None)])

    async def end_job(self, job: Job) -> None:
        """Its client has gone. Should this fail, the lease on the node ends the job later."""
        with suppress(Unavailable):
            await self._service.actors.shim(CONTROL_TIMEOUT).cancel(job.number, CLIENT_GONE)
        with suppress(Unavailable):
            await self._ask_own(job, "close")  # a shell ignores SIGTERM, and ends on a hang-up

    async def _find(self, id: str) -> tuple[Job, int | None]:
        job, index = await self._jobs.find(id)
        await isolation.require_may_enter(self._service.config, self._jobs.requester, job)
        return job, index

    async def _ask_own(self, job: Job, action: Action) -> None:
        if (task := self._jobs.task(job, 0)) and task.runs:
            with suppress(BadInput):  # the node's runner is too old to have started it
                await self._ask(task, str(task.runs[-1][0]), action)

    async def _ask(
        self, task: Task, name: str, action: Action, **fields: Any
    ) -> wire.SessionState | None:
        number = name.partition("-")[0]
        node = next((node for attempt, node in task.runs if str(attempt) == number), None)
        if node is None:
            return None
        request = {
            "protocol": PROTOCOL,
            "key": f"{task.id}.{number}",
            "session": f"{task.id}.{name}",
            "action": action,
        }
        generation = task.generation if task.node == node else ""
        supervisor = self._service.supervisor
        return await supervisor.ask_session(
            node, generation, cast(wire.SessionRequest, request | fields)
        )

    def _first_running(self, job: Job) -> Task | None:
        return self._service.journal.first_running_task(job.number) if job.running else None
