"""Selects jobs in the journal."""

from typing import NamedTuple

from raykorn.actors.store.database import Dialect
from raykorn.protocol.jobs import RAY_REQUEST


class Filter(NamedTuple):
    """A field that is empty matches every job."""

    finished: bool  # whether finished jobs are included
    state: str = ""  # the state that users are shown
    queue: str = ""  # this queue, or any below it
    user: str = ""  # the submitter
    search: str = ""  # part of the id or the name; a job with no name is matched by its program
    searcher: str = ""  # if set, only this user's jobs are matched by their program
    from_ray: bool = False  # only those that Ray's Jobs API lists
    name: str = ""  # the job's name, in which * ? and [] are wildcards
    node: str = ""  # it has a task there or, with finished jobs, had one at its end

    def where(self, sql: Dialect) -> tuple[str, list[str]]:
        """A WHERE clause, and the values of its parameters."""
        search = self.search.encode().lower().decode()  # as both databases lower a name: ASCII only
        terms = {
            "state = ?": self.state,
            f"{sql.position}(queue || '.', ? || '.') = 1": self.queue,
            '"user" = ?': self.user,
            f"{sql.position}(request, ?) = 1": RAY_REQUEST if self.from_ray else "",
            f"{sql.position}(lower('job-' || number || ' ' || name), ?) > 0": search,
        }
        used = {term: [value] for term, value in terms.items() if value}
        if self.search and self.searcher:
            by_id = f"{sql.position}('job-' || number, ?) > 0"
            used[f'("user" = ? OR {by_id} OR {sql.job_is_named})'] = [self.searcher, search]
        if self.name:
            matches = f"{sql.job_is_named} AND (name = ? OR {sql.name_matches})"
            used[matches] = [self.name, sql.name_pattern(self.name)]
        if self.node:
            tasks = "tasks WHERE" if self.finished else f"{sql.live_tasks} WHERE live AND"
            on_node = f"EXISTS (SELECT 1 FROM {tasks} job = number AND {sql.task_is_on_node})"
            used[on_node] = [self.node]
        where = " AND ".join(["TRUE" if self.finished else "finished IS NULL", *used])
        return where, [value for values in used.values() for value in values]
