"""Reads the journal's tasks."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec

from raykorn.actors.store.database import Database, Dialect
from raykorn.actors.store.records import FIRST_PLACEHOLDER, Job, Stage, Task
from raykorn.protocol.jobs import CANCELLED, FINAL, RUNNING, SUCCEEDED

PAGE_ROWS = 2000  # a long read is made in pages, so that it holds little at a time

T = TypeVar("T")


class TaskTable:
    """A part of `Journal`."""

    _db: Database
    _sql: Dialect

    def tasks(self, job: int, indexes: range) -> list[Task]:
        where = "job = ? AND idx >= ? AND idx < ?"
        return self._all(
            Task, f"tasks WHERE {where} ORDER BY idx", job, indexes.start, indexes.stop
        )

    def tasks_in(self, job: int, state: str, places: range) -> list[Task]:
        """Of the job's tasks that users are shown in this state, those at these places by index."""
        source = f"{self._in_state(state)} ORDER BY idx LIMIT ? OFFSET ?"
        return self._all(Task, source, job, len(places), places.start) if places else []

    def count_tasks(self, job: Job, state: str) -> int:
        """How many records `tasks_in` can give."""
        if state not in FINAL:
            return int(
                self._db.rows(f"SELECT count(*) FROM {self._in_state(state)}", job.number)[0][0]
            )
        # A job that has ended counts those that it never created among the cancelled.
        is_counted = state == CANCELLED and job.finished is not None and not job.app
        return job.results.get(state, 0) - (job.spec.count - job.expanded if is_counted else 0)

    def _in_state(self, state: str) -> str:
        """A table and a condition, whose parameter is the job's number."""
        sql, own = self._sql, f"job = ? AND idx < {FIRST_PLACEHOLDER}"
        if state in FINAL:
            return f"tasks WHERE {own} AND NOT live AND {sql.task_outcome} = '{state}'"
        runs = f"({sql.task_has_started} OR {sql.task_stage} = '{Stage.ENDED}')"
        return (
            f"{sql.live_tasks} WHERE live AND {own} AND {'' if state == RUNNING else 'NOT'} {runs}"
        )

    def succeeded_indexes(self, job: int) -> Iterator[int]:
        """In order."""
        where = f"job = ? AND idx > ? AND NOT live AND {self._sql.task_outcome} = ?"
        query, after = f"SELECT idx FROM tasks WHERE {where} ORDER BY idx LIMIT ?", -1
        while rows := self._db.rows(query, job, after, SUCCEEDED, 10 * PAGE_ROWS):
            yield from (index for (index,) in rows)
            after = rows[-1][0]

    def tasks_by_index(self, job: int, indexes: Sequence[int]) -> dict[int, Task]:
        """The indexes are in order, and the job has no others between them."""
        found = self.tasks(job, range(indexes[0], indexes[-1] + 1)) if indexes else []
        return {task.index: task for task in found}

    def live_tasks(self) -> list[Task]:
        return list(self.scan_live_tasks())

    def scan_live_tasks(self) -> Iterator[Task]:
        """By job and index."""
        source = f"{self._sql.live_tasks} WHERE live AND (job, idx) > (?, ?) ORDER BY job, idx"
        after = (0, 0)
        while tasks := self._all(Task, f"{source} LIMIT ?", *after, PAGE_ROWS):
            after = (tasks[-1].job, tasks[-1].index)
            yield from tasks

    def live_tasks_of(self, job: int) -> list[Task]:
        return self._all(Task, f"{self._sql.live_tasks} WHERE live AND job = ? ORDER BY idx", job)

    def last_done_tasks(self, job: int, limit: int) -> list[Task]:
        """The highest index first."""
        return self._all(
            Task, "tasks WHERE job = ? AND NOT live ORDER BY idx DESC LIMIT ?", job, limit
        )

    def pending_tasks(self, job: int, limit: int, include_waiting: bool = True) -> list[Task]:
        """A job's first tasks that have not started.

        Unless `include_waiting` is set, those that wait for a grant from the core are left out.
        """
        where = f"NOT ({self._sql.task_has_started}) AND {self._sql.task_stage} NOT IN (?, ?)"
        left_out = (Stage.ENDED, "" if include_waiting else Stage.WAITING)
        return self._first_live_tasks(job, limit, where, *left_out)

    def first_running_task(self, job: int) -> Task | None:
        return next(iter(self._running_tasks(job, 1)), None)

    def _running_tasks(self, job: int, limit: int) -> list[Task]:
        """Tasks start in order, so with the limit this seldom reads any that wait."""
        where = f"{self._sql.task_has_started} AND {self._sql.task_stage} != ?"
        return self._first_live_tasks(job, limit, where, Stage.ENDED)

    def _first_live_tasks(self, job: int, limit: int, where: str, *values: object) -> list[Task]:
        source = f"{self._sql.live_tasks} WHERE live AND job = ? AND {where} ORDER BY idx LIMIT ?"
        return self._all(Task, source, job, *values, limit)

    def _all(self, kind: type[T], source: str, *values: object) -> list[T]:
        rows = self._db.rows(f"SELECT body FROM {source}", *values)
        return [msgspec.json.decode(body, type=kind) for (body,) in rows]

    def _one(self, kind: type[T], source: str, *values: object) -> T | None:
        return next(iter(self._all(kind, source, *values)), None)
