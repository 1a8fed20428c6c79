"""Leader election: a Kubernetes Lease lets only one instance of the scheduler write.

As in client-go, only our own clock is trusted. Another holder's lease has expired once we have seen
it unchanged for its whole duration. We write only for two thirds of that duration after each
renewal, so we have stopped before anyone else can take over.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress
from datetime import datetime, timezone

import msgspec
from typing_extensions import NotRequired, TypedDict

from raykorn.cluster.backends.kubernetes.session import CONFLICT, NOT_FOUND, Refused, Session
from raykorn.protocol.errors import RaykornError, Unavailable
from raykorn.protocol.launch import KubernetesSection

log = logging.getLogger(__name__)


class LeaseSpec(TypedDict, total=False):
    holderIdentity: str
    leaseDurationSeconds: int
    acquireTime: str | None
    renewTime: str
    leaseTransitions: int


class LeaseMetadata(TypedDict):
    name: str
    resourceVersion: NotRequired[str]  # missing if the Lease does not exist yet


class LeaseObject(TypedDict):
    """The fields that we use. The others stay in the dict, and are written back unchanged."""

    metadata: LeaseMetadata
    spec: NotRequired[LeaseSpec]


class Lease:
    def __init__(self, session: Session, settings: KubernetesSection, identity: str) -> None:
        self._session = session
        self._identity = identity
        self._duration = settings.lease
        self._retry_period = self._duration / 7
        self._request_timeout = self._duration / 3
        self._name = settings.own_objects_name
        self._collection = f"/apis/coordination.k8s.io/v1/namespaces/{settings.namespace}/leases"
        self._path = f"{self._collection}/{self._name}"
        self._written: LeaseObject | None = None  # our last write; None if we have never led
        self._observed_version = ""  # the resourceVersion last seen under another holder
        self._observed_at = 0.0  # monotonic time at which we first saw that version
        self._valid_until = 0.0  # monotonic time until which we may write

    async def try_acquire_or_renew(self) -> bool:
        """Returns whether we hold it. Raises if we held it, and another has taken it since."""
        began = time.monotonic()
        lease = await self._read(self._request_timeout)
        spec, version = lease.get("spec", {}), lease["metadata"].get("resourceVersion", "")
        holder, transitions = spec.get("holderIdentity"), spec.get("leaseTransitions", 0)
        is_holder = holder == self._identity
        if self._written and version:
            has_changed_hands = transitions != self._written["spec"]["leaseTransitions"]
            if has_changed_hands or not is_holder:
                raise RaykornError(f"it has lost the Lease to {holder or 'another instance'}")
        if holder and not is_holder:
            if version != self._observed_version:
                self._observed_version, self._observed_at = version, time.monotonic()
            unchanged_for = time.monotonic() - self._observed_at
            if unchanged_for < spec.get("leaseDurationSeconds", self._duration):
                return False
        now = datetime.now(timezone.utc).isoformat(timespec="microseconds")
        lease["spec"] = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": math.ceil(self._duration),
            "acquireTime": spec.get("acquireTime") if is_holder else now,
            "renewTime": now,
            "leaseTransitions": transitions if is_holder else transitions + 1,
        }
        method, path = ("PUT", self._path) if version else ("POST", self._collection)
        try:
            reply = await self._session.request(method, path, lease, self._request_timeout)
        except Refused as error:
            if error.status != CONFLICT:
                raise
            return False
        self._written = msgspec.json.decode(reply)
        self._valid_until = began + self._duration * 2 / 3
        return True

    async def acquire(self) -> None:
        while not await self._try_and_log_errors():
            await asyncio.sleep(self._retry_period)

    async def keep_renewing(self) -> None:
        """Raises if another has taken it. While it cannot be renewed, `wait_until_valid` blocks."""
        while True:
            await asyncio.sleep(self._retry_period)
            await self._try_and_log_errors()

    async def wait_until_valid(self) -> None:
        while time.monotonic() >= self._valid_until:
            await asyncio.sleep(0.1)

    async def is_ours(self) -> bool:
        """Asks the API server. This is for the placeholder manager, which does not renew it."""
        return self._names_us(await self._read(self._request_timeout))

    async def release(self) -> None:
        """Give it up, so that a standby need not wait for it to expire."""
        self._valid_until = 0.0
        if not self._written:
            return
        with suppress(Refused, Unavailable):
            lease = await self._read(timeout=1)
            if self._names_us(lease):
                lease["spec"]["holderIdentity"] = ""
                await self._session.request("PUT", self._path, lease, timeout=1)

    def _names_us(self, lease: LeaseObject) -> bool:
        return lease.get("spec", {}).get("holderIdentity") == self._identity

    async def _try_and_log_errors(self) -> bool:
        try:
            return await self.try_acquire_or_renew()
        except (Refused, Unavailable) as error:
            log.warning("cannot acquire or renew the Lease: %s", error)
            return False

    async def _read(self, timeout: float) -> LeaseObject:
        try:
            reply = await self._session.request("GET", self._path, timeout=timeout)
        except Refused as error:
            if error.status != NOT_FOUND:
                raise
            return {"metadata": {"name": self._name}}
        lease: LeaseObject = msgspec.json.decode(reply)
        return lease
