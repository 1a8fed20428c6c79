"""Lists one kind of object, then watches it. A broken watch is resumed, or else it lists again."""

import asyncio
import logging
from collections.abc import Callable
from typing import Generic, TypeVar

import aiohttp
import msgspec
from msgspec.structs import replace

from raykorn.cluster.backends.kubernetes.decoding import decode
from raykorn.cluster.backends.kubernetes.session import MAX_BACKOFF, Refused, Session
from raykorn.protocol.errors import Unavailable
from raykorn.protocol.kubernetes import objects as o
from raykorn.protocol.kubernetes import storage as s
from raykorn.protocol.kubernetes.backend import Changed, Deleted, Event

_STORAGE = "/apis/storage.k8s.io/v1"
# An earlier release's RBAC forbids these. Until it is updated, we go on as if there were none.
OPTIONAL_PATHS: dict[type[o.Object], str] = {
    s.StorageClass: f"{_STORAGE}/storageclasses",
    s.CsiDriver: f"{_STORAGE}/csidrivers",
    s.CsiNode: f"{_STORAGE}/csinodes",
    s.StorageCapacity: f"{_STORAGE}/csistoragecapacities",
    o.DisruptionBudget: "/apis/policy/v1/poddisruptionbudgets",
}
PATHS: dict[type[o.Object], str] = {
    **OPTIONAL_PATHS,
    o.Node: "/api/v1/nodes",
    o.Namespace: "/api/v1/namespaces",
    o.PriorityClass: "/apis/scheduling.k8s.io/v1/priorityclasses",
    s.VolumeClaim: "/api/v1/persistentvolumeclaims",
    s.Volume: "/api/v1/persistentvolumes",
    o.Pod: "/api/v1/pods",
}
PAGE_SIZE = 2000
WATCH_TIMEOUT = 30  # the server then ends the watch, so a longer silence means a dead connection
WATCH_GRACE = 5.0
BATCH_DELAY = 0.05  # a pause after each read, so that a burst of events shares turns and commits

Kind = TypeVar("Kind", bound=o.Object)

log = logging.getLogger(__name__)


class ListMeta(o.Part):
    resource_version: str = ""
    continue_token: str = msgspec.field(default="", name="continue")


class Page(o.Part):
    metadata: ListMeta
    items: list[msgspec.Raw] | None = None


class WatchEvent(o.Part):
    type: str
    object: msgspec.Raw


class Status(o.Part):
    code: int = 500
    message: str = ""


class Identity(o.Part):
    name: str = ""
    uid: str = ""
    resource_version: str = ""


class AnyObject(o.Part):
    metadata: Identity


class Informer(Generic[Kind]):
    def __init__(
        self, session: Session, kind: type[Kind], path: str = "", **selectors: str
    ) -> None:
        self._session = session
        self._path = path or PATHS[kind]
        self._selectors = selectors
        self._kind = kind
        self._version = ""  # the resourceVersion to watch from; empty if we must list first
        self.cache: dict[str, Kind] = {}  # the objects that exist, by uid

    async def load(self) -> list[Event]:
        """List the objects, and return how they differ from the cache, deletions first."""
        found: dict[str, Kind] = {}
        changed: list[Event] = []
        query = self._selectors | {"limit": str(PAGE_SIZE)}
        while True:
            body = await self._session.request("GET", self._path, None, timeout=120, **query)
            page = decode(body, Page)
            # Each page is compared as it comes, so that the event loop runs between them.
            for new in filter(None, map(self._read, page.items or ())):
                old = self.cache.get(new.metadata.uid)
                if old is not None and old == new:
                    found[new.metadata.uid] = old  # the actor holds this one, so keep no copy
                else:
                    found[new.metadata.uid] = new
                    changed.append(Changed(new))
            if not page.metadata.continue_token:
                break
            query["continue"] = page.metadata.continue_token
        before, self.cache, self._version = self.cache, found, page.metadata.resource_version
        return [*(Deleted(old) for uid, old in before.items() if uid not in found), *changed]

    async def watch(self, emit: Callable[[list[Event]], None]) -> None:
        backoff, last_error = 0.05, ""
        while True:
            try:
                if not self._version:
                    emit(await self.load())
                await self._watch_once(emit)
                backoff, last_error = 0.01, ""
            except (Refused, Unavailable) as error:
                if str(error) != last_error:
                    log.warning("watching %s: %s", self._path, last_error := str(error))
                if isinstance(error, Refused):
                    # Our version is too old or, for a server restored from a backup, too new.
                    self._version = ""
                backoff = min(2 * backoff + 0.05, MAX_BACKOFF)
            await asyncio.sleep(backoff)

    async def _watch_once(self, emit: Callable[[list[Event]], None]) -> None:
        query = self._selectors | {
            "watch": "true",
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(WATCH_TIMEOUT),
        }
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=WATCH_TIMEOUT + WATCH_GRACE)
        partial_line = b""
        async with self._session.open("GET", self._path, None, timeout, query) as response:
            async for chunk in response.content.iter_any():
                *lines, partial_line = (partial_line + chunk).split(b"\n")
                events: list[Event] = []
                try:
                    events.extend(filter(None, map(self._apply, lines)))
                finally:  # the lines before an error are in the cache, so they must be emitted
                    if events:
                        emit(events)
                await asyncio.sleep(BATCH_DELAY)

    def _apply(self, line: bytes) -> Changed | Deleted | None:
        """Update the cache and the version from one line of a watch."""
        event = decode(line, WatchEvent)
        if event.type == "ERROR":
            status = decode(event.object, Status)
            raise Refused(status.message, status.code)
        found = None if event.type == "BOOKMARK" else self._read(event.object)
        if found is None:
            self._version = decode(event.object, AnyObject).metadata.resource_version
            return None
        self._version = found.metadata.resource_version
        if event.type == "DELETED":
            self.cache.pop(found.metadata.uid, None)
            return Deleted(found)
        self.cache[found.metadata.uid] = found
        return Changed(found)

    def _read(self, raw: msgspec.Raw) -> Kind | None:
        """An object that cannot be read counts as unchanged since it last could be."""
        try:
            return decode(raw, self._kind)
        except msgspec.ValidationError as error:
            about = decode(raw, AnyObject).metadata
            log.warning("cannot read %s in %s: %s", about.name, self._path, error)
            if old := self.cache.get(about.uid):
                metadata = replace(old.metadata, resource_version=about.resource_version)
                return replace(old, metadata=metadata)
            return None
