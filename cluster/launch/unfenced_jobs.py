"""Finds the jobs whose running tasks no fence would stop, so that a takeover cannot rely on one.

They began before `journal move`, on a local cluster with SQLite or under a release with no fencing.
"""

from contextlib import closing
from itertools import chain

from raykorn.actors.store.journal import Journal, JournalAddress
from raykorn.actors.store.records import ON_A_NODE
from raykorn.protocol.jobs import job_id


class UnfencedJobs:
    def __init__(self, address: JournalAddress) -> None:
        self._address = address
        self._numbers: list[int] | None = None  # None until the journal has been read

    def find(self) -> list[str]:
        """No other job can become one, so only the first call reads all live tasks. It blocks."""
        with closing(Journal.open(self._address, writable=False)) as journal:
            if self._numbers is None:
                tasks = journal.scan_live_tasks()
            else:
                tasks = chain.from_iterable(map(journal.live_tasks_of, self._numbers))
            found = {task.job for task in tasks if task.stage in ON_A_NODE and not task.fence_after}
        self._numbers = sorted(found)
        return [job_id(number) for number in self._numbers]
