"""Waits, inside an async actor, for other processes' objects and actors."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import ray

from . import private

T = TypeVar("T")

POLL_INTERVAL = 0.05
CPU_SHARE = 0.1  # with many actors, the polls are spaced out to use no more of a core than this


class Watcher(Generic[T]):
    """One thread looks at all that is awaited, however much that is."""

    def __init__(self, look: Callable[[list[T]], list[T]]) -> None:
        """`look` blocks for a moment, and returns the items that are done."""
        self._look = look
        self._awaited: dict[T, asyncio.Event] = {}
        self._polling: asyncio.Task[None] | None = None

    async def until_done(self, *items: T) -> None:
        events = [self._awaited.setdefault(item, asyncio.Event()) for item in items]
        if not self._polling or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        for event in events:
            await event.wait()

    async def _poll(self) -> None:
        while self._awaited:
            try:
                done = await asyncio.to_thread(self._look, list(self._awaited))
            except ray.exceptions.RayError:  # the GCS did not answer in time
                await asyncio.sleep(POLL_INTERVAL)
                continue
            for item in done:
                self._awaited.pop(item).set()
            await asyncio.sleep(0)  # those who were woken may have more to wait for


def finished_objects(refs: "list[ray.ObjectRef[Any]]") -> "list[ray.ObjectRef[Any]]":
    """To await an object would fetch it. A failure, or the death of its owner, finishes it too."""
    ray.wait(refs, timeout=POLL_INTERVAL, fetch_local=False)
    return ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)[0]


def dead_actors(ids: list[str]) -> list[str]:
    began = time.monotonic()
    dead = list(filter(private.is_dead, ids))
    if not dead:
        time.sleep(max(4 * POLL_INTERVAL, (time.monotonic() - began) / CPU_SHARE))
    return dead
