"""The dispatcher's Ray actor: it takes batches from senders, and calls their receivers."""

import logging
import time
from typing import NamedTuple

from raykorn.actors.dispatcher.machine import Dispatcher
from raykorn.actors.runtime.actor import Actor, Setup
from raykorn.actors.runtime.remote import proxy_for
from raykorn.protocol.actor_calls import ActorHandle, DispatcherCalls, ReceiverCalls
from raykorn.protocol.messages import DISPATCHER, Batch

log = logging.getLogger(__name__)


class Receiver(NamedTuple):
    epoch: int
    calls: ReceiverCalls


class DispatcherActor(Actor, DispatcherCalls):
    name = DISPATCHER
    steps = ("tracing", "links")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._machine = Dispatcher()
        self._receivers: dict[str, Receiver] = {}  # the newest incarnation of each, by name
        self._delivering = False  # true from the `links` step until its release

    async def start_links(self) -> None:
        self.lifecycle.own("links", self._close_links)
        self._delivering = True
        self._start_deliveries()

    async def connect(self, name: str, epoch: int, handle: ActorHandle) -> None:
        if name not in self._receivers or epoch > self._receivers[name].epoch:
            self._receivers[name] = Receiver(epoch, proxy_for(handle))
            self._start_deliveries()

    async def post(self, batches: list[Batch]) -> None:
        for batch in batches:
            self._machine.post(batch)
        self._start_deliveries()

    def _start_deliveries(self) -> None:
        if not self._delivering:
            return
        for name, receiver in self._receivers.items():
            batches, spans = self._machine.take(name, time.time())
            self.tracer.record(spans)
            if batches:
                self.background.spawn(self._deliver(name, receiver.calls, batches))

    async def _deliver(self, name: str, receiver: ReceiverCalls, batches: list[Batch]) -> None:
        replies = []
        try:
            replies = await receiver.deliver(batches)
        except Exception as error:  # the sender's link sends again what was not acknowledged
            log.debug("the %s took no batch: %s", name, error)
        self._machine.finish(name)
        await self.post(replies)

    async def _close_links(self) -> None:
        self._delivering = False
        await self.background.cancel()
