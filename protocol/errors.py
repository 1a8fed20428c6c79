"""Errors whose text is written for the user."""

import re
from collections.abc import Sequence

_PASSWORD_IN_URL = re.compile(r"(://[^\s:/@]{0,256}:)\S{1,1024}@")


class RaykornError(Exception):
    """The command line prints its text, without a traceback, and exits with `exit_status`."""

    exit_status = 1


class BadInput(RaykornError, ValueError):
    """The request or file is wrong, and sending it again will not help."""

    exit_status = 2


class NotFound(BadInput):
    """The job or task that was named does not exist."""


class Forbidden(BadInput):
    """The caller's token does not allow it."""


class KeyReused(BadInput):
    """An idempotency key has come again, with another request."""


class Unavailable(RaykornError):
    """The scheduler cannot answer now."""

    exit_status = 3


class Unauthorized(Unavailable):
    """The scheduler does not know the caller's token, so waiting for it will not help."""


class SessionLost(RaykornError):
    """An interactive session has ended without its process's exit code."""


class StillStarting(Unavailable):
    """An actor has not finished its start, and nothing shows that it will not."""


class JobFailed(RaykornError):
    """An executor's job ended before its call had returned or raised."""


def describe(error: BaseException) -> str:
    """The text of one of our errors, or the type and text of any other."""
    if isinstance(error, RaykornError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def first_few(names: Sequence[str], limit: int = 5) -> str:
    """List names for a message, and count those that are left out."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def quote(text: object, limit: int = 80) -> str:
    """Quote a user's text for a message, with control characters escaped and a long tail cut.

    A URL's password is left out.
    """
    whole = _PASSWORD_IN_URL.sub(r"\1***@", str(text)[: limit + 2000])
    return repr(whole if len(whole) <= limit else whole[:limit] + "...")
