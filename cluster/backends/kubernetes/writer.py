"""Carries out commands, many at once. Binds never wait behind events."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial

import msgspec

from raykorn.actors.runtime.lifecycle import Background
from raykorn.cluster.backends.kubernetes.session import (
    CONFLICT,
    NOT_FOUND,
    Refused,
    Session,
    persist,
    pod_url,
)
from raykorn.protocol.errors import Unavailable
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes.objects import Pod

WRITERS, REPORTERS = 24, 24
MAX_REPORTS = 50_000  # events and conditions beyond this are dropped
BIND_TRIES = 4

log = logging.getLogger(__name__)


class Writer:
    def __init__(
        self,
        session: Session,
        scheduler: str,
        until_allowed: Callable[[], Awaitable[None]],
        may_judge_orphans: Callable[[], Awaitable[bool]],
        emit: Callable[[list[k.Event]], None],
    ) -> None:
        self._session = session
        self._scheduler = scheduler
        self._until_allowed = until_allowed
        self._may_judge_orphans = may_judge_orphans
        self._emit = emit
        self._writes: asyncio.Queue[k.Command] = asyncio.Queue()
        self._reports: asyncio.Queue[k.Command] = asyncio.Queue()

    def start(self, background: Background) -> None:
        self._background = background
        for queue in [self._writes] * WRITERS + [self._reports] * REPORTERS:
            background.spawn(self._work(queue))

    def put(self, command: k.Command) -> None:
        if not (
            isinstance(command, k.Announce)
            or (isinstance(command, k.SetUnscheduled) and not command.fails)
        ):
            self._writes.put_nowait(command)
        elif self._reports.qsize() < MAX_REPORTS:
            self._reports.put_nowait(command)

    async def _work(self, queue: asyncio.Queue[k.Command]) -> None:
        while True:
            command = await queue.get()
            try:
                match command:
                    case k.Bind():
                        await self._bind(command, tries_left=BIND_TRIES - 1)
                    case k.Create():
                        await self._write(
                            "POST", pod_url(command.name.partition("/")[0]), command.manifest
                        )
                    case k.Delete():
                        await self._delete(command)
                    case k.SetUnscheduled():
                        await self._write(
                            "PATCH", f"{pod_url(command.pod.path)}/status", _status(command)
                        )
                    case k.Announce():
                        await self._announce(command)
            except Refused as error:
                self._refused(command, error)

    def _refused(self, command: k.Command, error: Refused) -> None:
        if isinstance(command, k.Create) and "already exists" not in str(error):
            self._emit([k.CreateFailed(command.name, str(error))])
        elif error.status not in (NOT_FOUND, CONFLICT):  # those mean that the pod has moved on
            log.warning("%s was refused: %s", type(command).__name__, error)
            if isinstance(command, k.Delete):  # someone is waiting for its room
                self._background.spawn(self._later(10, partial(self._requeue, command)))

    async def _bind(self, bind: k.Bind, tries_left: int) -> None:
        """The watch tells of success. Failure is told only once the pod is known to be unbound."""
        pod, about = bind.pod, bind.pod.metadata
        target = {"apiVersion": "v1", "kind": "Node", "name": bind.node}
        await self._until_allowed()
        try:
            body = {"metadata": {"name": about.name, "uid": about.uid}, "target": target}
            await self._session.request("POST", f"{pod_url(pod.path)}/binding", body)
        except (Refused, Unavailable) as error:
            now = await persist(partial(self._read, pod))
            if now is None or now.metadata.uid != about.uid or now.is_over:
                return
            if not now.spec.node_name and tries_left:
                again = partial(self._bind, bind, tries_left - 1)
                self._background.spawn(self._later(2 ** (BIND_TRIES - 1 - tries_left), again))
            elif not now.spec.node_name:
                self._emit([k.BindFailed(about.uid, f"cannot bind it to {bind.node}: {error}")])
            if now.spec.node_name != bind.node:
                return
        self.put(
            k.Announce(
                pod, "Scheduled", f"{pod.path} is bound to node {bind.node}", action="Binding"
            )
        )

    async def _read(self, pod: Pod) -> Pod | None:
        try:
            return msgspec.json.decode(
                await self._session.request("GET", pod_url(pod.path)), type=Pod
            )
        except Refused as error:
            if error.status != NOT_FOUND:
                raise Unavailable(str(error)) from None
            return None

    async def _delete(self, delete: k.Delete) -> None:
        if not delete.is_orphan or await persist(self._may_judge_orphans):
            options = {"preconditions": {"uid": delete.uid}} if delete.uid else {}
            await self._write("DELETE", pod_url(delete.name), options)

    async def _announce(self, event: k.Announce) -> None:
        about = event.about.metadata
        subject = {"apiVersion": "v1", "kind": type(event.about).__name__, "uid": about.uid}
        body = {
            "metadata": {"name": f"{about.name[:200].rstrip('.-')}.{os.urandom(8).hex()}"},
            "eventTime": datetime.now(UTC).isoformat(timespec="microseconds"),
            "reportingController": self._scheduler,
            "reportingInstance": "raykorn",
            "regarding": subject | {"namespace": about.namespace, "name": about.name},
            "type": "Warning" if event.warns else "Normal",
            "reason": event.reason,
            "action": event.action or event.reason,
            "note": event.note.encode()[:1000].decode(errors="ignore"),
        }
        await self._write(
            "POST", f"/apis/events.k8s.io/v1/namespaces/{about.namespace}/events", body
        )

    async def _write(self, method: str, path: str, body: object) -> None:
        async def attempt() -> None:
            await self._until_allowed()
            await self._session.request(method, path, body)

        await persist(attempt)

    async def _later(self, seconds: float, work: Callable[[], Awaitable[None]]) -> None:
        await asyncio.sleep(seconds)
        await work()

    async def _requeue(self, command: k.Command) -> None:
        self.put(command)


def _status(change: k.SetUnscheduled) -> dict[str, object]:
    """The version is a precondition, so it cannot undo a bind that overtook it."""
    condition = {
        "type": "PodScheduled",
        "status": "False",
        "reason": change.reason,
        "message": change.message,
    }
    if change.pod.condition("PodScheduled").status != "False":
        condition["lastTransitionTime"] = datetime.now(UTC).isoformat(timespec="seconds")
    ending = {"phase": "Failed", "reason": change.reason, "message": change.message}
    return {
        "metadata": {"resourceVersion": change.pod.metadata.resource_version},
        "status": {"conditions": [condition], **(ending if change.fails else {})},
    }
