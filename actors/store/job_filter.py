"""Selects jobs in the journal."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from raykorn.actors.store.database import Dialect
from raykorn.actors.store.tables import json_list
from raykorn.protocol.jobs import RAY_REQUEST

JobSort = Literal["id", "name", "state", "queue", "user", "age"]


class Filter(NamedTuple):
    """A field that is empty matches every job."""

    finished: bool  # whether finished jobs are included
    state: str = ""  # the state that users are shown
    queue: str = ""  # this queue, or any below it
    user: str = ""  # the submitter
    search: str = ""  # part of the id or the name; a job with no name is matched by its command
    searcher: str = ""  # if set, only the commands that this user may see are matched
    administered: Sequence[str] = ()  # the queues in which the searcher may see everyone's
    from_ray: bool = False  # only those that Ray's Jobs API lists
    name: str = ""  # the job's name, in which * ? and [] are wildcards
    node: str = ""  # it has a task there or, with finished jobs, had one at its end

    def where(self, sql: Dialect) -> tuple[str, list[str]]:
        """A WHERE clause, and the values of its parameters."""
        terms = {
            "state = ?": self.state,
            f"{sql.position}(queue || '.', ? || '.') = 1": self.queue,
            '"user" = ?': self.user,
            f"{sql.position}(request, ?) = 1": RAY_REQUEST if self.from_ray else "",
        }
        used = {term: [value] for term, value in terms.items() if value}
        if self.search:
            shown, values = self._shown_name(sql)
            search = self.search.encode().lower().decode()  # both databases lower only ASCII
            matches = f"{sql.position}(lower('job-' || number || ' ' || {shown}), ?) > 0"
            used[matches] = [*values, search]
        if self.name:
            matches = f"{sql.job_is_named} AND (name = ? OR {sql.name_matches})"
            used[matches] = [self.name, sql.name_pattern(self.name)]
        if self.node:
            tasks = "tasks WHERE" if self.finished else f"{sql.live_tasks} WHERE live AND"
            on_node = f"EXISTS (SELECT 1 FROM {tasks} job = number AND {sql.task_is_on_node})"
            used[on_node] = [self.node]
        where = " AND ".join(["TRUE" if self.finished else "finished IS NULL", *used])
        return where, [value for values in used.values() for value in values]

    def sort_key(self, sql: Dialect, sort: JobSort) -> tuple[str, list[str]]:
        """An expression for ORDER BY, and the values of its parameters."""
        if sort == "name":
            shown, values = self._shown_name(sql)
            return f"lower({shown})", values
        return {"id": "number", "age": "-number"}.get(sort, f'"{sort}"'), []

    def _shown_name(self, sql: Dialect) -> tuple[str, list[str]]:
        """A job's name as the searcher sees it, so that nothing depends on a hidden command."""
        if not self.searcher:
            return "name", []
        in_theirs = (
            f"EXISTS (SELECT 1 FROM ({sql.texts}) AS theirs"
            f" WHERE {sql.position}(queue || '.', theirs.value || '.') = 1)"
        )
        may_see = f'"user" = ? OR {sql.job_is_named} OR {in_theirs}'
        values = [self.searcher, json_list(self.administered)]
        return f"CASE WHEN {may_see} THEN name ELSE '' END", values
