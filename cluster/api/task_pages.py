"""Pages of a job's tasks, of one state and in any order."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from raykorn.actors.shim.views import task_view
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Job
from raykorn.protocol.errors import BadInput
from raykorn.protocol.jobs import CANCELLED, PENDING
from raykorn.protocol.views import TaskView

MAX_SORTED = 10_000  # any order but that of the ids reads all the tasks that match

TaskSort = Literal["id", "state", "attempt", "node", "time", "exit_code"]


class TaskQuery(NamedTuple):
    state: str  # empty for any
    sort: TaskSort
    descending: bool
    offset: int
    limit: int


class TaskPages:
    """Use it within one snapshot of the journal."""

    def __init__(self, journal: Journal, cluster: str, job: Job, obstacle: str) -> None:
        self._journal = journal
        self._cluster = cluster
        self._job = job
        self._obstacle = obstacle

    def page(self, query: TaskQuery, now: float) -> tuple[list[TaskView], int]:
        """The tasks, and how many match in all."""
        state, sort, descending, offset, limit = query
        stored = self._journal.count_tasks(self._job, state) if state else 0
        total = stored + self._count_uncreated(state) if state else self._job.spec.count
        if sort == "id":
            first = total - offset - limit if descending else offset
            views = self._by_index(state, stored, range(max(first, 0), min(first + limit, total)))
            return views[::-1] if descending else views, total
        if total > MAX_SORTED:
            raise BadInput(f"sort: more than {MAX_SORTED:,} tasks can be sorted only by id")
        views = self._by_index(state, stored, range(total))
        views.sort(key=_sort_key(sort, now), reverse=descending)
        return views[offset : offset + limit], total

    def _by_index(self, state: str, stored: int, places: range) -> list[TaskView]:
        """Of those in this state, `stored` have records. The rest have higher indexes."""
        job = self._job
        if state:
            of_stored = range(places.start, min(places.stop, stored))
            tasks = {t.index: t for t in self._journal.tasks_in(job.number, state, of_stored)}
            rest = range(max(places.start - stored, 0), max(places.stop - stored, 0))
            indexes = [*tasks, *self._uncreated(state, rest)]
        else:
            indexes = job.spec.indexes(places)
            tasks = self._journal.tasks_by_index(job.number, indexes)
        return [task_view(self._cluster, job, i, tasks.get(i), self._obstacle) for i in indexes]

    def _count_uncreated(self, state: str) -> int:
        job = self._job
        uncreated = 0 if job.app else job.spec.count - job.expanded
        cancelled = uncreated if job.cancel else len(job.skipped)
        return {CANCELLED: cancelled, PENDING: uncreated - cancelled}.get(state, 0)

    def _uncreated(self, state: str, places: range) -> list[int]:
        """The indexes at these places among the tasks in this state that have no record yet."""
        job = self._job
        if not places:
            return []
        if state == CANCELLED and not job.cancel:
            return job.skipped[places.start : places.stop]
        skipped = [] if job.cancel else job.skipped
        first = job.expanded + places.start
        for position in map(job.spec.position, skipped):
            first += position is not None and position <= first
        indexes = job.spec.indexes(range(first, first + len(places) + len(skipped)))
        return sorted(set(indexes).difference(skipped))[: len(places)]


def _sort_key(sort: TaskSort, now: float) -> Callable[[TaskView], float | str]:
    keys: dict[str, Callable[[TaskView], float | str]] = {
        "state": lambda task: task.state,
        "attempt": lambda task: task.attempt,
        "node": lambda task: task.node or "",
        "time": lambda task: (task.finished or now) - task.started if task.started else -1,
        "exit_code": lambda task: -1 if task.exit_code is None else task.exit_code,
    }
    return keys[sort]
