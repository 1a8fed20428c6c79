"""The shim's and the placeholder manager's connections to the API server."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from raykorn.actors.runtime.lifecycle import Background, in_thread
from raykorn.cluster.backends.kubernetes import configmaps
from raykorn.cluster.backends.kubernetes.informer import PATHS, Informer
from raykorn.cluster.backends.kubernetes.lease import Lease
from raykorn.cluster.backends.kubernetes.session import Session, persist
from raykorn.cluster.backends.kubernetes.writer import Writer
from raykorn.protocol.errors import BadInput
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes.objects import ConfigMap, Pod
from raykorn.protocol.kubernetes.task_groups import OURS
from raykorn.protocol.launch import KubernetesSection

log = logging.getLogger(__name__)


class Place(NamedTuple):
    settings: KubernetesSection
    identity: str  # it outlasts a restart, so a new shim has the Lease at once
    partition: str
    queues: str  # for when the ConfigMaps have none


class Connection:
    def __init__(
        self, place: Place, emit: Callable[[list[Any]], None], fail: Callable[[BaseException], None]
    ) -> None:
        self._place = place
        self._emit = emit
        self._background = Background(fail)
        self._session = Session(place.settings)
        self._lease = Lease(self._session, place.settings, place.identity)
        name = place.settings.scheduler_name
        self._writer = Writer(self._session, name, self._until_allowed, self._lease.is_ours, emit)

    def perform(self, commands: list[k.Command]) -> None:
        for command in commands:
            self._writer.put(command)

    async def close(self) -> None:
        await self._background.cancel()
        await self._lease.release()
        await self._session.close()

    async def _until_allowed(self) -> None:
        """The placeholder manager acts only on the word of a shim that has the Lease."""


class ManagerConnection(Connection):
    async def open(self) -> list[k.Event]:
        pods = Informer(
            self._session, Pod, labelSelector=f"{OURS}={self._place.settings.scheduler_name}"
        )
        await pods.load()
        self._writer.start(self._background)
        self._background.spawn(pods.follow(self._emit))
        return [k.Listing(list(pods.known.values()))]


class ShimConnection(Connection):
    async def open(self) -> list[k.Event]:
        if await self._lease.try_to_hold():
            self._background.spawn(self._lease.keep())
            return [await self._lead()]
        self._background.spawn(self._stand_by())
        return []

    async def _until_allowed(self) -> None:
        await self._lease.until_safe()

    async def _stand_by(self) -> None:
        await self._lease.acquire()
        self._background.spawn(self._lease.keep())
        self._emit([await persist(self._lead)])

    async def _lead(self) -> k.Listing:
        """No watch begins before the listing is whole, so the machine hears it first."""
        folder = f"/api/v1/namespaces/{self._place.settings.namespace}/configmaps"
        maps = [
            Informer(self._session, ConfigMap, folder, fieldSelector=f"metadata.name={name}")
            for name in configmaps.NAMES
        ]
        informers = [Informer(self._session, kind) for kind in PATHS]
        for informer in (*maps, *informers):
            await informer.load()
        settings = await self._read_settings(maps)
        self._writer.start(self._background)
        for informer in informers:
            self._background.spawn(informer.follow(self._emit))
        changed = asyncio.Event()
        for informer in maps:
            self._background.spawn(informer.follow(lambda _: changed.set()))
        self._background.spawn(self._follow_settings(maps, changed))
        return k.Listing(
            [one for informer in informers for one in informer.known.values()], settings
        )

    async def _follow_settings(self, maps: list[Informer], changed: asyncio.Event) -> None:
        while await changed.wait():
            changed.clear()
            if settings := await self._read_settings(maps):
                self._emit([settings])

    async def _read_settings(self, maps: list[Informer]) -> k.Configured | None:
        """With a bad file, the queues stay as they last were."""
        found = [
            one
            for informer in maps
            for one in informer.known.values()
            if isinstance(one, ConfigMap)
        ]
        try:
            return await in_thread(
                partial(configmaps.read_settings, found, self._place.queues, self._place.partition)
            )
        except BadInput as error:
            log.warning("%s", error)
            self.perform(
                [k.Announce(map, "InvalidConfig", str(error), warns=True) for map in found[-1:]]
            )
            return None
