import time

from raykorn.actors.placeholders.machine import PlaceholderManager
from raykorn.actors.placeholders.pods import PlaceholderPods
from raykorn.actors.shell import PeerActor
from raykorn.protocol.messages import PLACEHOLDERS
from raykorn.protocol.views import Books


class PlaceholderActor(PeerActor[PlaceholderManager]):
    name = PLACEHOLDERS
    steps = ("tracing", "backend", "links", "snapshot")

    async def start_backend(self) -> None:
        self.machine = PlaceholderManager(self.setup.epoch)
        await self.open_backend()

    async def books(self) -> Books:
        self.require_running()
        return self.machine.books()


class PlaceholderPodsActor(PeerActor[PlaceholderPods]):
    name, steps = PlaceholderActor.name, PlaceholderActor.steps

    async def start_backend(self) -> None:
        self.machine = PlaceholderPods(self.setup.epoch)
        for event in await self.open_backend():
            self.machine.on_event(event, time.time())

    async def books(self) -> Books:
        self.require_running()
        return self.machine.books()
