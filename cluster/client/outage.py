"""Repeats requests while the scheduler restarts, for clients that follow something."""

import time
from collections.abc import Callable
from typing import TypeVar

from raykorn.cluster.client.api import Api
from raykorn.protocol.errors import Unauthorized, Unavailable

OUTAGE_TIMEOUT = 300.0
RETRY_DELAY = 0.5
WORTH_SAYING = 2.0  # a shorter outage is not reported

T = TypeVar("T")


def despite_outage(
    api: Api, request: Callable[[], T], on_outage: Callable[[], object] = lambda: None
) -> T:
    """`request` must be safe to repeat. `on_outage` is called at most once."""
    failed_at, has_said = None, False
    while True:
        try:
            if failed_at is not None:
                api.find_again()
            return request()
        except Unauthorized:
            raise
        except Unavailable:
            failed_at = failed_at or time.monotonic()
            if (waited := time.monotonic() - failed_at) > OUTAGE_TIMEOUT:
                raise
        if waited > WORTH_SAYING and not has_said:
            has_said = True
            on_outage()
        time.sleep(RETRY_DELAY)
