"""The applied queues and the drained nodes. The shim keeps them, as the core has no journal."""

from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from raykorn.actors.shim.jobs.state import State
from raykorn.protocol import messages as m
from raykorn.protocol.errors import BadInput
from raykorn.protocol.queues.changes import summarize, with_draining
from raykorn.protocol.queues.config import PartitionConfig


class ReloadRequest(NamedTuple):
    """A request to apply new queues."""

    ticket: str  # the caller is answered under this
    config: PartitionConfig
    text: str  # the queues.yaml that `config` came from


class Configuration:
    def __init__(self, state: State) -> None:
        self._state = state
        self._pending_reloads: dict[int, ReloadRequest] = {}  # by number, until the core answers
        self._serial = count()  # numbers the `Reload` messages

    def reload(self, request: ReloadRequest) -> None:
        """The core tries it first. Only if it agrees is the change journalled, and answered."""
        number = next(self._serial)
        self._pending_reloads[number] = request
        if self._state.unsent_jobs is None:  # or it follows the snapshot
            self._state.core.send(m.Reload(number, request.config))

    def resend_reloads(self) -> None:
        for number, request in self._pending_reloads.items():
            self._state.core.send(m.Reload(number, request.config))

    def reloaded(self, message: m.Reloaded, in_use: Iterable[str]) -> None:
        state, request = self._state, self._pending_reloads.pop(message.ticket)
        if message.error:
            state.replies.append((request.ticket, BadInput(message.error)))
            return
        old = state.settings.config
        state.settings.config = with_draining(request.config, old, in_use)
        state.settings.text = request.text
        state.settings_changed = True
        state.replies.append((request.ticket, summarize(old, state.settings.config)))

    def drop_drained_queues(self, in_use: Iterable[str]) -> None:
        """Forget the queues that a reload removed, once their last jobs have finished."""
        config = self._state.settings.config
        listed = [queue for queue in config.queues if not queue.draining]
        if len(listed) < len(config.queues):
            kept = with_draining(replace(config, queues=listed), config, in_use)
            self._state.settings.config = kept
            self._state.settings_changed |= kept != config

    def set_drained(self, name: str, drained: bool) -> None:
        settings = self._state.settings
        others = set(settings.drained) - {name}
        settings.drained = sorted(others | {name} if drained else others)
        self._state.settings_changed = True
        self.send_node(name)

    def send_node(self, name: str) -> None:
        """Tell the core of a node's capacity, its drain and the foreign work on it."""
        if node := self._state.nodes.get(name):
            send = self._state.core.send
            drained = node.draining or name in self._state.settings.drained
            send(m.SetNode(name, node.capacity, node.labels, drained, node.generation))
            send(m.SetForeign(name, name, node.foreign) if node.foreign else m.RemoveForeign(name))
