"""Typed calls to an actor."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from raykorn.protocol.actor_calls import ActorHandle


class Proxy:
    """Stands for any interface of `protocol/actor_calls.py`, and forwards its calls.

    Assign it to a variable of that interface's type, and each call is checked against it.
    """

    def __init__(self, forward: Callable[..., Awaitable[Any]]) -> None:
        """`forward` is given the method's name, and then its arguments."""
        self._forward = forward

    def __getattr__(self, method: str) -> Any:
        return partial(self._forward, method)


def proxy_for(handle: ActorHandle) -> Proxy:
    """Calls one incarnation of an actor. A call is sent at once, whether or not it is awaited."""
    return Proxy(lambda method, *args, **kwargs: getattr(handle, method).remote(*args, **kwargs))
