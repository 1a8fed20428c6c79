import logging
import time
from typing import Any

from raykorn.actors.dispatcher.machine import Dispatcher
from raykorn.actors.runtime.actor import Actor, Setup
from raykorn.protocol.messages import DISPATCHER, Batch

log = logging.getLogger(__name__)


class DispatcherActor(Actor):
    name = DISPATCHER
    steps = ("tracing", "links")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._machine = Dispatcher()
        self._receivers: dict[str, tuple[int, Any]] = {}
        self._open = False

    async def start_links(self) -> None:
        self.life.own("links", self._close)
        self._open = True
        self._send()

    async def connect(self, name: str, epoch: int, handle: Any) -> None:
        if name not in self._receivers or epoch > self._receivers[name][0]:
            self._receivers[name] = (epoch, handle)
            self._send()

    async def post(self, batches: list[Batch]) -> None:
        """Returns at once, so no sender ever waits for a receiver."""
        now = time.time()
        for batch in batches:
            self._machine.post(batch, now)
        self._send()

    def _send(self) -> None:
        for name, (_, handle) in self._receivers.items():
            if self._open and (batches := self._machine.take(name)):
                self.background.spawn(self._deliver(name, handle, batches))

    async def _deliver(self, name: str, handle: Any, batches: list[Batch]) -> None:
        replies = None
        try:
            replies = await handle.deliver.remote(batches)
        except Exception as error:
            log.debug("the %s took no batch: %s", name, error)
        self.tracer.record(self._machine.finish(name, replies is not None, time.time()))
        await self.post(replies or [])

    async def _close(self) -> None:
        self._open = False
        await self.background.cancel()
