"""Which jobs wait for which others to end."""

from collections import defaultdict, deque
from collections.abc import Callable

from raykorn.actors.shim.jobs.journal_reader import JournalReader
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import Job
from raykorn.protocol.errors import BadInput
from raykorn.protocol.jobs import CANCELLED, FAILED, SUCCEEDED, Spec, parse_id

_ENDINGS = {SUCCEEDED: "succeeded", FAILED: "failed", CANCELLED: "was cancelled"}


class Dependencies:
    def __init__(self, state: State, journal: JournalReader) -> None:
        self._state = state
        self._journal = journal
        # By job id: the jobs that wait for it to end, by number.
        self._dependents: dict[str, dict[int, Job]] = defaultdict(dict)
        # Each job that has yet to learn of a dependency's end, with that one's id and final state.
        self.unsettled: deque[tuple[Job, str, str]] = deque()

    def refusal(self, spec: Spec) -> BadInput | None:
        state = self._state
        return refusal(
            spec, lambda n: state.jobs.get(n) or state.changed_jobs.get(n) or self._journal.job(n)
        )

    def add(self, job: Job) -> None:
        for id in job.waiting_for:
            number = parse_id(id)[0]
            if number in self._state.jobs:
                self._dependents[id][job.number] = job
            else:  # it finished, and the previous shim did not get as far as this job
                ended = self._journal.job(
                    number
                )  # one that is no longer kept cannot be vouched for
                self.unsettled.append((job, id, ended.state if ended else CANCELLED))

    def finished(self, job: Job) -> None:
        for id in job.waiting_for:
            if (waiting := self._dependents.get(id)) is not None:
                waiting.pop(job.number, None)
        dependents = self._dependents.pop(job.id, {}).values()
        self.unsettled += [(other, job.id, job.state) for other in dependents]

    def settle_next(self) -> tuple[Job, str]:
        """Tell one job of an end. Returns it, and why it must be cancelled if it must."""
        job, id, state = self.unsettled.popleft()
        if job.finished is not None:
            return job, ""
        if not job.spec.may_follow(id, state):
            after = f"after {id}" if id in job.spec.after else f"after a failure of {id}"
            return job, f"it was to run {after}, which {_ENDINGS[state]}"
        job.waiting_for.remove(id)
        self._state.save(job)
        return job, ""


def refusal(spec: Spec, find: Callable[[int], Job | None]) -> BadInput | None:
    """Why a new job's dependencies could never be met."""
    for option in ("after", "after_any", "after_failure"):
        for id in getattr(spec, option):
            if (job := find(parse_id(id)[0])) is None or not job.queue:
                return BadInput(f"{option}: no job {id}")
            if job.finished is not None and not spec.may_follow(id, job.state):
                ending = _ENDINGS[job.state] if job.state == CANCELLED else f"has {job.state}"
                return BadInput(f"{option}: {id} {ending}, so this job could never start")
    return None
