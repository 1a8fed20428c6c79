"""The shim's and the placeholder manager's connections to the API server."""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple

from raykorn.actors.runtime.lifecycle import Background, in_thread
from raykorn.cluster.backends.kubernetes import configmaps
from raykorn.cluster.backends.kubernetes.informer import OPTIONAL_PATHS, PATHS, Informer
from raykorn.cluster.backends.kubernetes.lease import Lease
from raykorn.cluster.backends.kubernetes.session import (
    FORBIDDEN,
    Refused,
    Session,
    retry_until_answered,
)
from raykorn.cluster.backends.kubernetes.writer import Writer
from raykorn.protocol.errors import BadInput
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes.objects import ConfigMap, Pod
from raykorn.protocol.kubernetes.task_groups import PLACEHOLDER_LABEL
from raykorn.protocol.launch import KubernetesSection

log = logging.getLogger(__name__)


class ConnectionConfig(NamedTuple):
    settings: KubernetesSection
    identity: str  # our name in the Lease; a restarted shim has the same, and so leads at once
    partition: str  # the partition of the queue file that we schedule
    fallback_queues: str  # the queue file to use if the ConfigMaps have none
    environment: dict[str, str]  # that of `up`, in which its credentials are found

    def session(self) -> Session:
        return Session(self.settings, self.environment)


class BaseConnection:
    def __init__(
        self,
        config: ConnectionConfig,
        emit: Callable[[list[k.Event]], None],
        fail: Callable[[BaseException], None],
    ) -> None:
        self._config = config
        self._emit = emit
        self._background = Background(fail)
        self._session = config.session()
        self._lease = Lease(self._session, config.settings, config.identity)
        name = config.settings.scheduler_name
        self._writer = Writer(
            self._session, name, self._wait_until_may_write, self._lease.is_ours, emit
        )

    def perform(self, commands: list[k.Command]) -> None:
        for command in commands:
            self._writer.put(command)

    async def close(self) -> None:
        await self._background.cancel()
        await self._lease.release()
        await self._session.close()

    async def _wait_until_may_write(self) -> None:
        """The placeholder manager need not wait: only a shim with the Lease sends it requests."""


class PlaceholderConnection(BaseConnection):
    async def open(self) -> list[k.Event]:
        pods = Informer(
            self._session,
            Pod,
            labelSelector=f"{PLACEHOLDER_LABEL}={self._config.settings.scheduler_name}",
        )
        await pods.load()
        self._writer.start(self._background)
        self._background.spawn(pods.watch(self._emit))
        return [k.Listing(list(pods.cache.values()))]


class ShimConnection(BaseConnection):
    async def open(self) -> list[k.Event]:
        if await self._lease.try_acquire_or_renew():
            self._background.spawn(self._lease.keep_renewing())
            return [await self._start_leading()]
        self._background.spawn(self._stand_by())
        return []

    async def _wait_until_may_write(self) -> None:
        await self._lease.wait_until_valid()

    async def _stand_by(self) -> None:
        await self._lease.acquire()
        self._background.spawn(self._lease.keep_renewing())
        self._emit([await retry_until_answered(self._start_leading)])

    async def _start_leading(self) -> k.Listing:
        """List everything before any watch begins, so that the listing is the first event."""
        maps = configmaps.informers(self._session, self._config.settings.namespace)
        informers = [Informer(self._session, kind) for kind in PATHS]
        for map_informer in maps:
            await map_informer.load()
        for kind, informer in zip(PATHS, informers, strict=True):
            try:
                await informer.load()
            except Refused as error:
                if not (kind in OPTIONAL_PATHS and error.status == FORBIDDEN):
                    raise
        settings = await self._read_settings(maps)
        self._writer.start(self._background)
        for informer in informers:
            self._background.spawn(informer.watch(self._emit))
        changed = asyncio.Event()
        for map_informer in maps:
            self._background.spawn(map_informer.watch(lambda _: changed.set()))
        self._background.spawn(self._watch_settings(maps, changed))
        objects = [found for informer in informers for found in informer.cache.values()]
        return k.Listing(objects, settings)

    async def _watch_settings(
        self, maps: list[Informer[ConfigMap]], changed: asyncio.Event
    ) -> None:
        while True:
            await changed.wait()
            changed.clear()
            self._emit([await self._read_settings(maps)])

    async def _read_settings(
        self, maps: list[Informer[ConfigMap]]
    ) -> k.Configured | k.Misconfigured:
        found = configmaps.cached(maps)
        fallback, partition = self._config.fallback_queues, self._config.partition
        try:
            return await in_thread(lambda: configmaps.read_settings(found, fallback, partition)[0])
        except BadInput as error:
            log.warning("%s", error)
            return k.Misconfigured(str(error), found[-1] if found else None)
