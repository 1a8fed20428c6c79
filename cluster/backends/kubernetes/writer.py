"""Carries out commands on the API server, many at once.

Events and pod conditions only inform users, so they have a queue of their own, and a bind never
waits behind them. While binds wait, most of that queue's workers pause, and leave the API server's
time to the binds.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime, timezone
from functools import partial

from raykorn.actors.runtime.lifecycle import Background
from raykorn.cluster.backends.kubernetes.decoding import decode
from raykorn.cluster.backends.kubernetes.informer import PATHS
from raykorn.cluster.backends.kubernetes.session import (
    CONFLICT,
    NOT_FOUND,
    Refused,
    Session,
    pod_url,
    retry_until_answered,
)
from raykorn.protocol.errors import Unavailable
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes.objects import Object, Pod
from raykorn.protocol.kubernetes.storage import BOUND_BY_CONTROLLER, SELECTED_NODE, Volume

WRITE_WORKERS = 32
REPORT_WORKERS = 32
STEADY_REPORT_WORKERS = 2  # of those; they never pause
MAX_REPORTS = 50_000  # events and conditions beyond this are dropped
BIND_TRIES = 4
DELETE_RETRY_DELAY = 10.0

log = logging.getLogger(__name__)


class Writer:
    def __init__(
        self,
        session: Session,
        scheduler: str,
        wait_until_may_write: Callable[[], Awaitable[None]],
        holds_lease: Callable[[], Awaitable[bool]],
        emit: Callable[[list[k.Event]], None],
    ) -> None:
        self._session = session
        self._scheduler = scheduler
        self._wait_until_may_write = wait_until_may_write
        self._holds_lease = holds_lease
        self._emit = emit
        self._writes: asyncio.Queue[k.Command] = asyncio.Queue()
        self._reports: asyncio.Queue[k.Command] = asyncio.Queue()
        self._no_write_waits = asyncio.Event()
        self._no_write_waits.set()

    def start(self, background: Background) -> None:
        self._background = background
        for _ in range(WRITE_WORKERS):
            background.spawn(self._work_on_writes())
        for number in range(REPORT_WORKERS):
            background.spawn(self._work_on_reports(pauses=number >= STEADY_REPORT_WORKERS))

    def put(self, command: k.Command) -> None:
        only_informs = isinstance(command, k.RecordEvent) or (
            isinstance(command, k.SetUnscheduled) and not command.fails
        )
        if not only_informs:
            self._writes.put_nowait(command)
            self._no_write_waits.clear()
        elif self._reports.qsize() < MAX_REPORTS:
            self._reports.put_nowait(command)

    async def _work_on_writes(self) -> None:
        while True:
            command = await self._writes.get()
            if self._writes.empty():
                self._no_write_waits.set()
            await self._carry_out(command)

    async def _work_on_reports(self, pauses: bool) -> None:
        while True:
            if pauses:
                await self._no_write_waits.wait()
            await self._carry_out(await self._reports.get())

    async def _carry_out(self, command: k.Command) -> None:
        try:
            match command:
                case k.Bind():
                    await self._bind(command, tries_left=BIND_TRIES - 1)
                case k.ReserveVolume():
                    url = f"{PATHS[Volume]}/{command.volume.path}"
                    await self._write("PATCH", url, _claim_ref_patch(command))
                case k.SelectNode():
                    await self._select_node(command)
                case k.Create():
                    namespace = command.name.partition("/")[0]
                    await self._write("POST", pod_url(namespace), command.manifest)
                case k.Delete():
                    await self._delete(command)
                case k.SetUnscheduled():
                    await self._write(
                        "PATCH", f"{pod_url(command.pod.path)}/status", _status_patch(command)
                    )
                case k.RecordEvent():
                    await self._announce(command)
        except Refused as error:
            self._on_refusal(command, error)

    def _on_refusal(self, command: k.Command, error: Refused) -> None:
        if isinstance(command, k.Create) and "already exists" not in str(error):
            self._emit([k.CreateFailed(command.name, str(error))])
        elif error.status not in (NOT_FOUND, CONFLICT):  # these mean it is gone or changed
            log.warning("%s was refused: %s", type(command).__name__, error)
            if isinstance(command, k.ReserveVolume | k.SelectNode):
                changed = command.volume if isinstance(command, k.ReserveVolume) else command.claim
                cause = f"cannot change {changed.path}: {error}"
                self._emit([k.StorageWriteFailed(changed.metadata.uid, cause)])
            elif isinstance(command, k.Delete):  # another pod may be waiting for its capacity
                retry = partial(self._requeue, command)
                self._background.spawn(self._later(DELETE_RETRY_DELAY, retry))

    async def _bind(self, bind: k.Bind, tries_left: int) -> None:
        """The watch reports success. A failure is reported only if the pod is known to be unbound.

        A request that failed may still have had its effect, so the pod is read back first.
        """
        pod, metadata = bind.pod, bind.pod.metadata
        target = {"apiVersion": "v1", "kind": "Node", "name": bind.node}
        await self._wait_until_may_write()
        try:
            about = {"name": metadata.name, "uid": metadata.uid, "annotations": bind.annotations}
            body = {"metadata": about, "target": target}
            await self._session.request("POST", f"{pod_url(pod.path)}/binding", body)
        except (Refused, Unavailable) as error:
            current = await retry_until_answered(partial(self._read, pod))
            if current is None or current.metadata.uid != metadata.uid or current.is_terminated:
                return
            if not current.spec.node_name and tries_left:
                backoff = 2 ** (BIND_TRIES - 1 - tries_left)
                retry = partial(self._bind, bind, tries_left - 1)
                self._background.spawn(self._later(backoff, retry))
            elif not current.spec.node_name:
                self._emit([k.BindFailed(metadata.uid, f"cannot bind it to {bind.node}: {error}")])
            if current.spec.node_name != bind.node:
                return
        note = f"{pod.path} is bound to node {bind.node}"
        self.put(k.RecordEvent(pod, "Scheduled", note, action="Binding"))

    async def _read(self, pod: Pod) -> Pod | None:
        try:
            return decode(await self._session.request("GET", pod_url(pod.path)), Pod)
        except Refused as error:
            if error.status != NOT_FOUND:
                raise Unavailable(str(error)) from None
            return None

    async def _select_node(self, select: k.SelectNode) -> None:
        about = select.claim.metadata
        url = f"/api/v1/namespaces/{about.namespace}/persistentvolumeclaims/{about.name}"
        metadata = _if_unchanged(select.claim, {SELECTED_NODE: select.node})
        await self._write("PATCH", url, {"metadata": metadata})

    async def _delete(self, delete: k.Delete) -> None:
        if not delete.is_orphan or await retry_until_answered(self._holds_lease):
            options = {"preconditions": {"uid": delete.uid}} if delete.uid else {}
            await self._write("DELETE", pod_url(delete.name), options)

    async def _announce(self, event: k.RecordEvent) -> None:
        metadata = event.about.metadata
        subject = {"apiVersion": "v1", "kind": type(event.about).__name__, "uid": metadata.uid}
        body = {
            "metadata": {"name": f"{metadata.name[:200].rstrip('.-')}.{os.urandom(8).hex()}"},
            "eventTime": datetime.now(timezone.utc).isoformat(timespec="microseconds"),
            "reportingController": self._scheduler,
            "reportingInstance": "raykorn",
            "regarding": subject | {"namespace": metadata.namespace, "name": metadata.name},
            "type": "Warning" if event.warns else "Normal",
            "reason": event.reason,
            "action": event.action or event.reason,
            "note": event.note.encode()[:1000].decode(errors="ignore"),
        }
        await self._write(
            "POST", f"/apis/events.k8s.io/v1/namespaces/{metadata.namespace}/events", body
        )

    async def _write(self, method: str, path: str, body: object) -> None:
        async def attempt() -> None:
            await self._wait_until_may_write()
            await self._session.request(method, path, body)

        await retry_until_answered(attempt)

    async def _later(self, seconds: float, work: Callable[[], Awaitable[None]]) -> None:
        await asyncio.sleep(seconds)
        await work()

    async def _requeue(self, command: k.Command) -> None:
        self.put(command)


def _if_unchanged(found: Object, annotations: Mapping[str, str]) -> dict[str, object]:
    """The metadata of a patch that fails if the object has changed since we saw it."""
    return {"resourceVersion": found.metadata.resource_version, "annotations": annotations}


def _claim_ref_patch(reserve: k.ReserveVolume) -> dict[str, object]:
    """With the annotation, the volume controller frees the volume if the claim gets another."""
    about = reserve.claim.metadata
    claim = {"namespace": about.namespace, "name": about.name, "uid": about.uid}
    annotations = {} if reserve.volume.spec.claim_ref else {BOUND_BY_CONTROLLER: "yes"}
    return {
        "metadata": _if_unchanged(reserve.volume, annotations),
        "spec": {"claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", **claim}},
    }


def _status_patch(change: k.SetUnscheduled) -> dict[str, object]:
    """It names the pod's resourceVersion, so that it cannot undo a bind that overtook it."""
    condition = {
        "type": "PodScheduled",
        "status": "False",
        "reason": change.reason,
        "message": change.message,
    }
    if change.pod.condition("PodScheduled").status != "False":
        condition["lastTransitionTime"] = datetime.now(timezone.utc).isoformat(timespec="seconds")
    failed = {"phase": "Failed", "reason": change.reason, "message": change.message}
    return {
        "metadata": _if_unchanged(change.pod, change.annotations),
        "status": {"conditions": [condition], **(failed if change.fails else {})},
    }
