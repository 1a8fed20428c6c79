"""Wakes the requests that wait for a job or a task to end. One watcher serves them all."""

import asyncio
from collections import defaultdict

from raykorn.actors.store.journal import Journal, JournalError

SHORTEST_PAUSE = 0.005  # after a new request, since many jobs end at once
LONGEST_PAUSE = 0.05
PAUSE_PER_SUBJECT = 0.0002  # keeps the watcher to a small part of a CPU, however many wait

Subject = tuple[int, int | None]  # a job's number and, for a task, its index


class Endings:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.waiters: dict[Subject, set[asyncio.Future[None]]] = defaultdict(set)
        self._watcher: asyncio.Task[None] | None = None
        self._pause = SHORTEST_PAUSE
        self._checked: int | None = None  # the journal's version when none of them had ended

    async def wait(self, job: int, index: int | None, timeout: float) -> None:
        """Returns when it has ended or is no longer kept, or after the timeout."""
        subject, ended = (job, index), asyncio.get_running_loop().create_future()
        self.waiters[subject].add(ended)
        self._pause, self._checked = SHORTEST_PAUSE, None
        self._watcher = self._watcher or asyncio.create_task(self._watch())
        try:
            await asyncio.wait([ended], timeout=timeout)
        finally:
            self.waiters[subject].remove(ended)
            if not self.waiters[subject]:
                del self.waiters[subject]
            if not self.waiters:
                self._watcher.cancel()
                self._watcher = None

    def check(self) -> None:
        """Wake those whose wait is over. It reads no job unless the journal has changed."""
        try:
            version = self._journal.version()  # first, so that no commit can go unnoticed
            ended = [] if version == self._checked else self._journal.ended(list(self.waiters))
            self._checked = version
        except JournalError:
            ended = list(self.waiters)  # each reads the journal, and reports the error itself
        for subject in ended:
            for waiter in self.waiters[subject]:
                if not waiter.done():
                    waiter.set_result(None)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(max(self._pause, PAUSE_PER_SUBJECT * len(self.waiters)))
            self._pause = min(1.5 * self._pause, LONGEST_PAUSE)
            self.check()
