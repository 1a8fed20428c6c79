"""How the API reads and searches tasks' logs."""

from functools import partial

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.cluster.api import log_search, log_text
from raykorn.cluster.api.jobs import Jobs
from raykorn.cluster.api.service import Service
from raykorn.cluster.node.runner.logs import RESULT, Log
from raykorn.protocol.errors import NotFound
from raykorn.protocol.jobs import attempt_key, job_id, task_id
from raykorn.protocol.views import LogMatches

LOG_CHUNK = 2**20


class TaskLogs:
    """The logs that one caller may read. A job's id stands for its first task."""

    def __init__(self, service: Service, jobs: Jobs) -> None:
        self._service = service
        self._jobs = jobs

    async def read(
        self,
        id: str,
        attempt: int | None,
        stream: str,
        offset: int,
        tail: int,
        limit: int = LOG_CHUNK,
    ) -> tuple[int, bytes]:
        """An offset, and the log's bytes from there. The offset skips what has been dropped."""
        log, has_ended = await self._open(id, attempt, stream)
        start = max(offset, log.end() - tail) if tail else offset
        if stream == RESULT:
            return log.read(start, limit)
        return log_text.read(log, start, limit, is_cut=start > offset, has_ended=has_ended)

    async def search(
        self, id: str, attempt: int | None, stream: str, text: str, offset: int
    ) -> LogMatches:
        log, _ = await self._open(id, attempt, stream)
        async with self._service.searching:
            return await in_thread(partial(log_search.search, log, text, offset))

    async def loss(self, id: str) -> str:
        return log_text.loss(self._service.output, job_id((await self._jobs.parse(id))[0]))

    async def _open(self, id: str, attempt: int | None, stream: str) -> tuple[Log, bool]:
        """The log, and whether its attempt has ended."""
        job, index = await self._jobs.find(id)
        index = job.spec.first_index if index is None else index
        task = self._jobs.task(job, index)
        if task and task.pod:
            namespace, pod = task.pod.split("/")
            raise NotFound(f"a pod's log is with its kubelet: kubectl logs -n {namespace} {pod}")
        latest = task.runs[-1][0] if task and task.runs else 0
        if attempt and attempt > latest:
            raise NotFound(f"attempt {attempt} of {task_id(job.id, index)} has no log")
        is_live = task is not None and task.attempt == (attempt or latest) and not task.finished
        key = attempt_key(job.id, index, attempt or latest)
        return Log(self._service.output, key, stream), not is_live
