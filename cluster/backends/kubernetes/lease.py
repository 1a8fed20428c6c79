"""The Lease that lets only one instance write."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from raykorn.cluster.backends.kubernetes.session import CONFLICT, NOT_FOUND, Refused, Session
from raykorn.protocol.errors import RaykornError, Unavailable
from raykorn.protocol.launch import KubernetesSection

log = logging.getLogger(__name__)


class Lease:
    """Only our own clock is trusted: another's hold is over once unchanged for its term."""

    def __init__(self, session: Session, settings: KubernetesSection, identity: str) -> None:
        self._session = session
        self._identity = identity
        self._term = settings.lease
        self._name = f"raykorn-{settings.scheduler_name}"
        self._folder = f"/apis/coordination.k8s.io/v1/namespaces/{settings.namespace}/leases"
        self._last: dict[str, Any] = {}  # as we wrote it
        self._seen = ("", 0.0)  # another's version, and since when
        self._safe_until = 0.0
        self.pause = self._term / 7

    async def try_to_hold(self) -> bool:
        began, lease = time.monotonic(), await self._read()
        spec, version = lease.get("spec", {}), lease["metadata"].get("resourceVersion", "")
        holder, transitions = spec.get("holderIdentity"), spec.get("leaseTransitions", 0)
        if (
            self._last
            and (holder, transitions) != (self._identity, self._last["spec"]["leaseTransitions"])
            and version
        ):
            raise RaykornError(f"it has lost the Lease to {holder or 'another instance'}")
        if holder and holder != self._identity:
            self._seen = self._seen if self._seen[0] == version else (version, time.monotonic())
            if time.monotonic() - self._seen[1] < spec.get("leaseDurationSeconds", self._term):
                return False
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        lease["spec"] = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": math.ceil(self._term),
            "acquireTime": spec.get("acquireTime") if holder == self._identity else now,
            "renewTime": now,
            "leaseTransitions": transitions + (holder != self._identity),
        }
        method, path = (
            ("PUT", f"{self._folder}/{self._name}") if version else ("POST", self._folder)
        )
        try:
            self._last = msgspec.json.decode(
                await self._session.request(method, path, lease, self._term / 3)
            )
        except Refused as error:
            if error.status != CONFLICT:
                raise
            return False
        self._safe_until = began + self._term * 2 / 3
        return True

    async def acquire(self) -> None:
        while not await self._try_quietly():
            await asyncio.sleep(self.pause)

    async def keep(self) -> None:
        """Raises if another has taken it. While it cannot be renewed, `until_safe` waits."""
        while True:
            await asyncio.sleep(self.pause)
            await self._try_quietly()

    async def until_safe(self) -> None:
        while time.monotonic() >= self._safe_until:
            await asyncio.sleep(0.1)

    async def is_ours(self) -> bool:
        """For an actor that does not hold it itself."""
        return bool((await self._read()).get("spec", {}).get("holderIdentity") == self._identity)

    async def release(self) -> None:
        """So that a standby need not wait out the term."""
        self._safe_until = 0.0
        with suppress(Refused, Unavailable):
            if (
                self._last
                and (lease := await self._read(1)).get("spec", {}).get("holderIdentity")
                == self._identity
            ):
                lease["spec"]["holderIdentity"] = ""
                await self._session.request("PUT", f"{self._folder}/{self._name}", lease, 1)

    async def _try_quietly(self) -> bool:
        try:
            return await self.try_to_hold()
        except (Refused, Unavailable) as error:
            log.warning("the Lease: %s", error)
            return False

    async def _read(self, timeout: float = 0) -> dict[str, Any]:
        try:
            path = f"{self._folder}/{self._name}"
            return dict(
                msgspec.json.decode(
                    await self._session.request("GET", path, None, timeout or self._term / 3)
                )
            )
        except Refused as error:
            if error.status != NOT_FOUND:
                raise
            return {"metadata": {"name": self._name}}
