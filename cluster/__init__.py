"""The outside world: the launcher, the backends, the API, the client and the command line.

The offered Python surface is what `__all__` lists. Every other module is internal.
"""

from typing import TYPE_CHECKING

from raykorn.protocol.errors import (
    BadInput,
    Forbidden,
    JobFailed,
    NotFound,
    RaykornError,
    Unavailable,
)

if TYPE_CHECKING:
    from raykorn.cluster.client.client import Client

__all__ = [
    "BadInput",
    "Client",
    "Forbidden",
    "JobFailed",
    "NotFound",
    "RaykornError",
    "Unavailable",
]


def __getattr__(name: str) -> object:
    # Every command imports this package, and few need the client.
    if name == "Client":
        from raykorn.cluster.client.client import Client

        return Client
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
