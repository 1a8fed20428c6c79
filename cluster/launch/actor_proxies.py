"""Typed calls to whichever incarnation of an actor runs. Nothing here imports Ray."""

import pickle
from collections.abc import Awaitable, Callable

from raykorn.actors.runtime.remote import Proxy
from raykorn.protocol.actor_calls import AuditCalls, Call, CoreCalls, ShimCalls
from raykorn.protocol.messages import CORE, PLACEHOLDERS, SHIM

RESTART_TIMEOUT = 20.0


class ActorProxies:
    """A call waits up to `restart_timeout` for its actor to run, and then raises Unavailable."""

    def __init__(self, call_actor: Callable[[str, Call, float], Awaitable[bytes]]) -> None:
        self._call_actor = call_actor

    def shim(self, restart_timeout: float = RESTART_TIMEOUT) -> ShimCalls:
        return self._proxy(SHIM, restart_timeout)

    def core(self, restart_timeout: float = RESTART_TIMEOUT) -> CoreCalls:
        return self._proxy(CORE, restart_timeout)

    def placeholder_manager(self, restart_timeout: float = RESTART_TIMEOUT) -> AuditCalls:
        return self._proxy(PLACEHOLDERS, restart_timeout)

    def _proxy(self, actor: str, restart_timeout: float) -> Proxy:
        async def forward(method: str, /, *args: object, **kwargs: object) -> object:
            call = Call(method, args, kwargs)
            return pickle.loads(await self._call_actor(actor, call, restart_timeout))

        return Proxy(forward)
