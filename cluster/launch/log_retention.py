"""Removes tasks' logs: for their age, for the cap on their total size, and for a nearly full disk.

Theory of operation
-------------------
The writers keep count of the space that the logs take (`runner/log_quota.py`), so a check reads one
small file. They stop a little above the cap, which leaves time to make room. Once the logs are
above the cap, a tenth of it is freed, so that the listing which that takes is rare:

1. Finished jobs lose their logs, the oldest first. A job that has just finished keeps its calls'
   results. If its logs are small it is passed over, since someone is probably about to read them.
2. The jobs with the most output lose their oldest files, until they are level.

On a nearly full disk only the first step is taken. Something else may be filling it, and then
no amount of removal would help.

The count drifts if a writer is killed or someone deletes files, so it is corrected at each expiry
and before the second step. A finished job's folder is measured only once for that.
"""

import math
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from raykorn.actors.store.journal import Journal, JournalAddress
from raykorn.cluster.launch import log_files
from raykorn.cluster.node.runner.log_quota import AGE, FULL_DISK, LOST, TOTAL_CAP, LogQuota
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.jobs import FINAL, job_id
from raykorn.protocol.launch import Retention

CHECK_INTERVAL = 0.25
EXPIRY_INTERVAL = 600.0
RETRY_DELAY = 5.0  # after a try at making room that has freed too little
ERROR_DELAY = 60.0
JUST_FINISHED = 600.0  # for how long after its end a job counts as that

OVERSHOOT, LEAST_OVERSHOOT = 0.05, 16 * 2**20  # how far above the cap the writers stop
FREED = 0.1  # the part of the cap that is freed at a time
SMALL = 0.01  # the part of the cap up to which a job's logs count as small
# The writers leave this much of the disk free, or this part of a small disk. Removal begins at
# twice as much.
DISK_RESERVE, MOST_RESERVED = 256 * 2**20, 0.05


@dataclass
class _Folder:
    """One job's logs."""

    path: str
    finished: float  # when the job did, or infinity
    is_in_journal: bool  # otherwise nobody can ask for these logs
    space: log_files.Space | None = None  # once it has been measured

    @property
    def job(self) -> str:
        return os.path.basename(self.path)

    def measure(self) -> log_files.Space:
        self.space = self.space or log_files.measure(self.path)
        return self.space


class LogRetention:
    def __init__(
        self, state: StateDir, journal: JournalAddress, cluster: str, retention: Retention
    ) -> None:
        self._state = state
        self._journal = journal
        self._folder = state.output / cluster
        self._retention = retention
        self._quota = LogQuota(self._folder)
        self._finished: dict[str, _Folder] = {}  # by path, as last listed
        # These are monotonic times.
        self._next_check_at = self._next_expiry_at = self._next_removal_at = 0.0

    def check(self) -> None:
        """Call this every `CHECK_INTERVAL`. It blocks."""
        now = time.monotonic()
        if now < self._next_check_at:
            return
        self._next_check_at = now + ERROR_DELAY  # so that a lasting error is not logged each time
        is_uncounted = self._quota.balance() is None
        (self._folder / LOST).mkdir(parents=True, exist_ok=True)
        self._set_limit()
        if is_uncounted or self._next_expiry_at <= now:
            self._expire()
            self._next_expiry_at = now + EXPIRY_INTERVAL
        if self._next_removal_at <= now and not self._make_room():
            self._next_removal_at = now + max(RETRY_DELAY, 20 * (time.monotonic() - now))
        self._next_check_at = 0.0

    def _set_limit(self) -> None:
        cap = self._retention.total_log_size
        by_cap = cap + max(int(OVERSHOOT * cap), LEAST_OVERSHOOT)
        free, reserve = self._disk()
        by_disk = self._used() + free - reserve
        self._quota.set_limit(min(by_cap, by_disk), is_set_by_disk=by_disk < by_cap)

    def _expire(self) -> None:
        cutoff = time.time() - self._retention.logs
        for folder in self._list():
            if folder.finished < cutoff:
                self._remove(folder, AGE, with_results=True)
        markers = list((self._folder / LOST).iterdir())
        with closing(Journal.open(self._journal, writable=False)) as journal:
            kept = _states(journal, (marker.stem for marker in markers))
        for marker in markers:
            if marker.stem not in kept:
                marker.unlink(missing_ok=True)
        self._recount()

    def _make_room(self) -> bool:
        """Returns False if there was too little to remove."""
        cap, (free, reserve) = self._retention.total_log_size, self._disk()
        target = int((1 - FREED) * cap)
        if self._used() > cap:
            if self._remove_finished(self._used() - target, TOTAL_CAP):
                return True
            folders = self._recount()
            return self._used() <= cap or self._level(folders, self._used() - target)
        return free >= 2 * reserve or self._remove_finished(3 * reserve - free, FULL_DISK)

    def _remove_finished(self, wanted: int, cause: str) -> bool:
        """Returns whether that much was freed."""
        recent, small = time.time() - JUST_FINISHED, SMALL * self._retention.total_log_size
        finished = (folder for folder in self._list() if folder.finished < math.inf)
        for folder in sorted(finished, key=lambda folder: (folder.is_in_journal, folder.finished)):
            if folder.finished < recent or not folder.is_in_journal:
                wanted -= self._remove(folder, cause, with_results=True)
            elif folder.measure().output > small:
                wanted -= self._remove(folder, cause, with_results=False)
            if wanted <= 0:
                return True
        return False

    def _level(self, folders: list[_Folder], wanted: int) -> bool:
        """Returns whether that much was freed."""
        folders.sort(key=lambda folder: (-folder.measure().output, folder.finished))
        level = _level_that_frees([folder.measure().output for folder in folders], wanted)
        for folder in folders:
            if wanted <= 0 or (excess := folder.measure().output - level) <= 0:
                break
            wanted -= self._free(
                folder, TOTAL_CAP, log_files.remove_oldest_output(folder.path, excess)
            )
        return wanted <= 0

    def _remove(self, folder: _Folder, cause: str, with_results: bool) -> int:
        return self._free(folder, cause, log_files.remove(folder.path, with_results=with_results))

    def _free(self, folder: _Folder, cause: str, removal: Iterable[int]) -> int:
        """Carry out a removal, and return the space. The writers get each part of it at once."""
        if folder.is_in_journal:
            self._quota.note_loss(folder.job, cause)
        folder.space, freed = None, 0
        for space in removal:
            self._quota.add(-space)
            freed += space
        return freed

    def _recount(self) -> list[_Folder]:
        """What is written meanwhile may count twice until the next time, but is never missed."""
        before, folders = self._used(), self._list()
        self._quota.add(sum(folder.measure().total for folder in folders) - before)
        self._set_limit()
        return folders

    def _list(self) -> list[_Folder]:
        """With the folders of earlier clusters, whose journals have been deleted."""
        paths = list(self._state.output.glob("*/job-*"))
        known = self._finished
        with closing(Journal.open(self._journal, writable=False)) as journal:
            states = _states(journal, (p.name for p in paths if p.parent == self._folder))
            folders = []
            for path in paths:
                state = states.get(path.name) if path.parent == self._folder else None
                folder = known.get(str(path)) or _describe(journal, path, state)
                folder.is_in_journal = state is not None
                folders.append(folder)
        self._finished = {folder.path: folder for folder in folders if folder.finished < math.inf}
        return folders

    def _used(self) -> int:
        balance = self._quota.balance()
        return balance.used if balance else 0

    def _disk(self) -> tuple[int, int]:
        """Its free space, and how much of that is reserved for the journal."""
        disk = shutil.disk_usage(self._folder)
        return disk.free, min(DISK_RESERVE, int(MOST_RESERVED * disk.total))


def _states(journal: Journal, names: Iterable[str]) -> dict[str, str]:
    """By id, for those of the names that are ids of jobs in the journal."""
    numbers = (name.removeprefix("job-") for name in names)
    states = journal.states(int(number) for number in numbers if number.isdecimal())
    return {job_id(number): state for number, state in states.items()}


def _describe(journal: Journal, path: Path, state: str | None) -> _Folder:
    if state and state not in FINAL:
        return _Folder(str(path), math.inf, True)
    if state and (job := journal.job(int(path.name.removeprefix("job-")))):
        return _Folder(str(path), job.finished or math.inf, True)
    return _Folder(str(path), path.stat().st_mtime, False)


def _level_that_frees(sizes: list[int], wanted: int) -> int:
    """The size to which the largest must all be cut to free so much. `sizes` is largest first."""
    total = 0
    for count, size in enumerate(sizes, 1):
        total += size
        level = (total - wanted) // count
        if count == len(sizes) or level >= sizes[count]:
            return max(level, 0)
    return 0
