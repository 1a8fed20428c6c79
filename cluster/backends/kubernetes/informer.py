"""Lists one kind of object, then watches it for ever: resuming where it can, else listing again."""

import asyncio
import logging
from collections.abc import Callable

import aiohttp
import msgspec

from raykorn.cluster.backends.kubernetes.session import LONGEST_PAUSE, Refused, Session
from raykorn.protocol.errors import Unavailable
from raykorn.protocol.kubernetes import objects as o
from raykorn.protocol.kubernetes.backend import Changed, Deleted

PATHS: dict[type[o.Object], str] = {
    o.Node: "/api/v1/nodes",
    o.Namespace: "/api/v1/namespaces",
    o.PriorityClass: "/apis/scheduling.k8s.io/v1/priorityclasses",
    o.VolumeClaim: "/api/v1/persistentvolumeclaims",
    o.Volume: "/api/v1/persistentvolumes",
    o.Pod: "/api/v1/pods",
}
PAGE = 2000
WATCH_FOR = 300
GATHER_FOR = 0.05  # after some news, so that a burst shares turns and commits

News = list[Changed | Deleted]

log = logging.getLogger(__name__)


class Position(o.Part):
    resource_version: str = ""
    more: str = msgspec.field(default="", name="continue")


class Page(o.Part):
    metadata: Position
    items: list[msgspec.Raw] | None = None


class Line(o.Part):
    type: str
    object: msgspec.Raw


class Failure(o.Part):
    code: int = 500
    message: str = ""


_decode_line = msgspec.json.Decoder(Line).decode


class Informer:
    def __init__(
        self, session: Session, kind: type[o.Object], path: str = "", **selectors: str
    ) -> None:
        self._session = session
        self._path = path or PATHS[kind]
        self._selectors = selectors
        self._decode = msgspec.json.Decoder(kind).decode
        self._version = ""
        self.known: dict[str, o.Object] = {}  # by uid

    async def load(self) -> News:
        """Returns how things differ from what was known. Those that went come first."""
        found: dict[str, o.Object] = {}
        query = self._selectors | {"limit": str(PAGE)}
        while True:
            page = msgspec.json.decode(
                await self._session.request("GET", self._path, None, 120, **query), type=Page
            )
            found |= {one.metadata.uid: one for one in map(self._decode, page.items or ())}
            if not page.metadata.more:
                break
            query["continue"] = page.metadata.more
        before, self.known, self._version = self.known, found, page.metadata.resource_version
        gone = [Deleted(old) for uid, old in before.items() if uid not in found]
        return [*gone, *(Changed(new) for uid, new in found.items() if before.get(uid) != new)]

    async def follow(self, emit: Callable[[News], None]) -> None:
        pause = 0.05
        while True:
            try:
                if not self._version:
                    emit(await self.load())
                await self._watch(emit)
                pause = 0.01
            except (Refused, Unavailable) as error:
                log.warning("watching %s: %s", self._path, error)
                if isinstance(error, Refused):  # too old, or too new for a server that was restored
                    self._version = ""
                pause = min(2 * pause + 0.05, LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def _watch(self, emit: Callable[[News], None]) -> None:
        query = self._selectors | {
            "watch": "true",
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(WATCH_FOR),
        }
        timeout, rest = aiohttp.ClientTimeout(WATCH_FOR + 30, sock_connect=10), b""
        async with self._session.open("GET", self._path, None, timeout, query) as response:
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                news: News = []
                try:
                    news.extend(filter(None, map(self._read, lines)))
                finally:
                    if news:
                        emit(news)
                await asyncio.sleep(GATHER_FOR)

    def _read(self, text: bytes) -> Changed | Deleted | None:
        line = _decode_line(text)
        if line.type == "ERROR":
            failure = msgspec.json.decode(line.object, type=Failure)
            raise Refused(failure.message, failure.code)
        if line.type == "BOOKMARK":
            self._version = msgspec.json.decode(
                line.object, type=o.Object
            ).metadata.resource_version
            return None
        found = self._decode(line.object)
        self._version = found.metadata.resource_version
        if line.type == "DELETED":
            self.known.pop(found.metadata.uid, None)
            return Deleted(found)
        self.known[found.metadata.uid] = found
        return Changed(found)
