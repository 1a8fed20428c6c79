"""Delivers the journal's events to each webhook, in order and at least once.

The shim only commits events, and knows nothing of webhooks. Here each webhook has three loops of
its own, so that a dead address delays nothing else. One reads new events into its backlog, one
sends the backlog, and one saves its cursor in the journal, from which the next process goes on.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from urllib.parse import urlsplit

import msgspec

from raykorn.actors.runtime.lifecycle import Background, in_thread, repeat
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Event
from raykorn.cluster.api.service import Service
from raykorn.cluster.api.webhooks.backlog import Backlog, Message
from raykorn.cluster.api.webhooks.body import make_body
from raykorn.cluster.api.webhooks.post import post
from raykorn.protocol.notifications import EVENTS, Notification

READ_EVERY = 0.5
READ_AT_ONCE = 5000  # events
SAVE_EVERY = 2.0  # while messages are being sent
IDLE_SAVE_EVERY = 60.0  # while only events of no interest go by

MAX_ATTEMPTS = 10
FIRST_BACKOFF = 1.0  # it doubles with each attempt
LONGEST_WAIT = 600.0  # whatever Retry-After asks for

log = logging.getLogger(__name__)


class Webhooks:
    def __init__(self, service: Service, fail: Callable[[BaseException], None]) -> None:
        by_key: dict[str, list[Notification]] = {}
        for entry in service.config.notifications:
            by_key.setdefault(entry.key, []).append(entry)
        self._webhooks = [Webhook(service, entries) for entries in by_key.values()]
        self._background = Background(fail)

    def open(self) -> None:
        for webhook in self._webhooks:
            self._background.spawn(repeat(READ_EVERY, webhook.read))
            self._background.spawn(repeat(READ_EVERY, webhook.send))
            self._background.spawn(repeat(SAVE_EVERY, webhook.save_if_due))

    async def close(self) -> None:
        await self._background.cancel()
        for webhook in self._webhooks:
            await webhook.save()


class Webhook:
    """One URL. It gets each event that any of its entries in the config wants, once."""

    def __init__(self, service: Service, entries: list[Notification]) -> None:
        self._service = service
        self._entries = entries
        self._url, self._key = entries[0].url, entries[0].key
        self._host = urlsplit(self._url).hostname  # all that logs show of the URL
        self._kinds = {kind for entry in entries for kind in entry.events or EVENTS}
        saved = service.journal.notified(self._key)
        assert saved is not None, "`up` stores it before the actors start"
        self._saved = saved  # the cursor that the journal has
        self._save_at = time.monotonic() + IDLE_SAVE_EVERY
        self._backlog = Backlog(saved)
        self._read_at = -math.inf  # all that was committed before this monotonic time is read

    async def read(self) -> None:
        backlog, began = self._backlog, time.monotonic()
        last = self._service.journal.events.last_id()
        while backlog.read_to < last:
            ids = range(backlog.read_to + 1, min(backlog.read_to + READ_AT_ONCE, last) + 1)
            for id, event in await in_thread(partial(self._wanted_among, ids)):
                backlog.add(id, event, time.time(), time.monotonic())
            backlog.read_to = ids[-1]
        self._read_at = began

    async def send(self) -> None:
        backlog = self._backlog
        while message := backlog.take(self._read_at):
            skipped = backlog.skipped
            if await self._deliver(message, skipped):
                backlog.skipped -= skipped
                if skipped:
                    log.warning("the webhook at %s has missed %d messages", self._host, skipped)
            else:
                backlog.skipped += 1
            backlog.finish()
            self._save_at = 0.0

    async def save_if_due(self) -> None:
        if time.monotonic() >= self._save_at:
            await self.save()

    async def save(self) -> None:
        self._save_at = time.monotonic() + IDLE_SAVE_EVERY
        if (cursor := self._backlog.cursor) != self._saved:
            await self._service.write(lambda journal: journal.set_notified(self._key, cursor))
            self._saved = cursor

    def _wanted_among(self, ids: range) -> list[tuple[int, Event]]:
        """It blocks. The API's own reader threads are left for its requests."""
        with closing(Journal.open(self._service.journal_address, writable=False)) as journal:
            found = journal.events.for_webhooks(ids, self._kinds)
        return [
            (id, event)
            for id, event in found
            if any(entry.wants(event.kind, event.queue) for entry in self._entries)
        ]

    async def _deliver(self, message: Message, skipped: int) -> bool:
        """Returns False if it gave up."""
        job = self._service.journal.job(message.event.job)
        body = make_body(self._service.cluster, message, job, skipped)
        for attempt in range(1, MAX_ATTEMPTS + 1):
            if not (failure := await post(self._url, msgspec.json.encode(body))):
                return True
            said = f"the webhook at {self._host} did not take {body.id}: {failure.cause}"
            if not failure.may_retry or attempt == MAX_ATTEMPTS:
                break
            wait = min(max(FIRST_BACKOFF * 2 ** (attempt - 1), failure.retry_after), LONGEST_WAIT)
            log.info("%s; trying again in %.0fs", said, wait)
            await asyncio.sleep(wait)
        log.warning("%s; giving up after attempt %d", said, attempt)
        return False
