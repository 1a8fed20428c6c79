"""The applied queues and the drained nodes: what the core could not work out again."""

from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from raykorn.actors.shim.jobs.state import State
from raykorn.protocol import messages as m
from raykorn.protocol.errors import BadInput
from raykorn.protocol.queues.changes import summarize, with_draining
from raykorn.protocol.queues.config import PartitionConfig


class Offer(NamedTuple):
    ticket: str
    config: PartitionConfig
    text: str


class Configuration:
    def __init__(self, state: State) -> None:
        self._state = state
        self._offers: dict[int, Offer] = {}
        self._serial = count()

    def offer(self, offer: Offer) -> None:
        """The core tries it first. Only if it agrees is the change journalled, and answered."""
        self._offers[number := next(self._serial)] = offer
        self._state.core.send(m.Reload(number, offer.config))

    def offer_again(self) -> None:
        for number, offer in self._offers.items():
            self._state.core.send(m.Reload(number, offer.config))

    def reloaded(self, message: m.Reloaded, in_use: Iterable[str]) -> None:
        state, offer = self._state, self._offers.pop(message.ticket)
        if message.error:
            state.replies.append((offer.ticket, BadInput(message.error)))
            return
        old = state.settings.config
        state.settings.config = with_draining(offer.config, old, in_use)
        state.settings.text = offer.text
        state.settings_changed = True
        state.replies.append((offer.ticket, summarize(old, state.settings.config)))

    def drop_drained_queues(self, in_use: Iterable[str]) -> None:
        config = self._state.settings.config
        listed = [queue for queue in config.queues if not queue.draining]
        if len(listed) < len(config.queues):
            kept = with_draining(replace(config, queues=listed), config, in_use)
            self._state.settings.config = kept
            self._state.settings_changed |= kept != config

    def set_drained(self, name: str, drained: bool) -> None:
        settings = self._state.settings
        settings.drained = sorted({*settings.drained, name} - (set() if drained else {name}))
        self._state.settings_changed = True
        self.announce(name)

    def announce(self, name: str) -> None:
        if node := self._state.nodes.get(name):
            send, drained = self._state.core.send, name in self._state.settings.drained
            send(
                m.SetNode(
                    name, node.capacity, node.labels, drained or node.draining, node.generation
                )
            )
            send(m.SetForeign(name, name, node.foreign) if node.foreign else m.RemoveForeign(name))
