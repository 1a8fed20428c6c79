"""The applied queues. The shim keeps them, as the core has no journal."""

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
    user: str = ""  # who has sent it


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
        old, old_text = state.settings.config, state.settings.text
        state.settings.config = with_draining(request.config, old, in_use)
        state.settings.text = request.text
        state.settings_changed = True
        state.budgets.configure(state.settings.config)
        changes = summarize(old, state.settings.config)
        if changes or request.text != old_text:
            state.log_admin(request.user, "config apply", "", "; ".join(changes))
        state.replies.append((request.ticket, changes))

    def drop_drained_queues(self, in_use: Iterable[str]) -> None:
        """Forget the queues that a reload removed, once their last jobs have finished."""
        config = self._state.settings.config
        listed = [queue for queue in config.queues if not queue.draining]
        if len(listed) < len(config.queues):
            kept = with_draining(replace(config, queues=listed), config, in_use)
            self._state.settings.config = kept
            self._state.settings_changed |= kept != config
