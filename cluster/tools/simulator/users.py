"""The users who submit jobs and retry until they are answered, and the check of what they get."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from raykorn.actors.shim.jobs.machine import Shim
from raykorn.actors.store.records import Job, Outcome
from raykorn.cluster.tools.simulator.hosts import MachineHost, System
from raykorn.cluster.tools.simulator.invariants import Invariant, Violation
from raykorn.cluster.tools.simulator.workload import LEAVES, random_job
from raykorn.protocol.actor_calls import Receipt
from raykorn.protocol.errors import BadInput, KeyReused
from raykorn.protocol.jobs import CANCELLED, FAILED, FINAL, SUCCEEDED, Requester, Spec, parse_id
from raykorn.protocol.messages import SHIM
from raykorn.protocol.resources import CPU
from raykorn.protocol.subsets import without_tasks

USERS = ("ines", "omar")


class Users:
    def __init__(self, system: System) -> None:
        self._system = system
        self._clock = system.clock
        self._random = system.clock.random
        self.unanswered: dict[str, Spec] = {}  # by request: submissions that are being repeated
        self.receipts: dict[str, str] = {}  # by request: the id of the job that was acknowledged
        self.cancelled: set[str] = set()  # the ids of jobs that were cancelled, whole or in part
        self._indexes: dict[str, set[int]] = {}  # by request: the tasks that a rerun must have
        self._requests = 0  # how many submissions there have been
        self.on_answer: dict[str, Callable[[object], None]] = {}  # by ticket, for other requests
        system.answer = self._answer

    def submit(self) -> None:
        self._submit(random_job(self._random, list(self.receipts.values())))

    def submit_small(self, seconds: float = 0.1) -> None:
        queue = self._random.choice(LEAVES)
        self._submit(Spec(["sleep", str(seconds)], {CPU: 500}, count=3, queue=queue, retries=1))

    def rerun_failed(self) -> None:
        journal = self._system.journal
        ended = [job for job in journal.jobs(finished=True) if job.state in (FAILED, CANCELLED)]
        if ended and not (job := self._random.choice(ended)).spec.gang:
            self._system.fault("rerun", job.id)
            succeeded = list(journal.succeeded_indexes(job.number))
            spec = replace(job.spec, after=[], after_any=[], after_failure=[], rerun_of=job.id)
            request = self._submit(without_tasks(spec, succeeded))
            self._indexes[request] = set(job.spec.indexes(range(job.spec.count))) - set(succeeded)

    def some_job(self) -> Job | None:
        """An acknowledged one, and mostly one that has not ended."""
        journal = self._system.journal
        jobs = [job for id in self.receipts.values() if (job := journal.job(parse_id(id)[0]))]
        unfinished = [job for job in jobs if job.finished is None]
        return self._random.choice(unfinished * 4 + jobs) if jobs else None

    def call_shim(self, request: Callable[[Shim], object]) -> None:
        """The request is lost if the shim is down."""
        host, shim = self._system.current[SHIM], self._system.machine(SHIM)
        if isinstance(host, MachineHost) and isinstance(shim, Shim):
            host.loop.on_request(partial(request, shim))

    def _submit(self, spec: Spec) -> str:
        self._requests += 1
        self.unanswered[request := f"request-{self._requests}"] = spec
        self._try_submitting(request, Requester(self._random.choice(USERS)))
        return request

    def _try_submitting(self, request: str, user: Requester) -> None:
        if spec := self.unanswered.get(request):
            self.call_shim(lambda shim: shim.submit(request, spec, user, self._clock.now))
            self._clock.after(1.5, partial(self._try_submitting, request, user))

    def _answer(self, ticket: str, answer: object) -> None:
        self._system.log(f"answer to {ticket}: {answer!r}")
        if check := self.on_answer.pop(ticket, None):
            check(answer)
        if isinstance(answer, KeyReused):
            raise Violation(Invariant.ONE_JOB_PER_SUBMISSION, f"{ticket} was taken for another")
        if isinstance(answer, Receipt):
            if self._system.journal.job(parse_id(answer.id)[0]) is None:
                raise Violation(
                    Invariant.JOB_NEVER_LOST,
                    f"{answer.id} was acknowledged before it was committed",
                )
            if self.receipts.setdefault(ticket, answer.id) != answer.id:
                raise Violation(Invariant.ONE_JOB_PER_SUBMISSION, f"{ticket} made two jobs")
        if self._clock.chance(0.1):
            self._system.fault("lost reply")
        elif isinstance(answer, Receipt | BadInput):
            self.unanswered.pop(ticket, None)

    def check_results(self) -> None:
        """Each acknowledged job has ended as its own command and its user's changes decide."""
        for request, id in self.receipts.items():
            job = self._system.journal.job(parse_id(id)[0])
            if job is None:
                raise Violation(Invariant.JOB_NEVER_LOST, f"{id} is not in the journal")
            if job.state not in FINAL:
                raise Violation(Invariant.WORK_FINISHES, f"{id} is still {job.state}")
            self._check_result(job)
            self._check_tasks(job, self._indexes.get(request, set(range(job.spec.count))))

    def _may_fail(self, job: Job) -> tuple[bool, bool]:
        """Whether it must fail, and whether it may."""
        spec = job.spec
        too_long = float(spec.command[1]) > (spec.time_limit or float("inf"))
        must = "false" in spec.command or (too_long and not job.has_new_time_limit)
        unlucky = job.has_new_time_limit or job.id in self._system.backend.failed_by_a_node
        return must, must or unlucky

    def _check_result(self, job: Job) -> None:
        spec, (must_fail, may_fail) = job.spec, self._may_fail(job)
        allowed = ({FAILED} if may_fail else set()) | (set() if must_fail else {SUCCEEDED})
        for needed, ids in ((SUCCEEDED, spec.after), (FAILED, spec.after_failure)):
            others = (self._system.journal.job(parse_id(id)[0]) for id in ids)
            if any(other and other.state != needed for other in others):
                allowed = {CANCELLED}
        if job.state not in allowed | ({CANCELLED} if job.id in self.cancelled else set()):
            detail = f"{job.id} ended as {job.state} ({job.reason}), not {sorted(allowed)}"
            raise Violation(Invariant.RIGHT_RESULTS, detail)
        if sum(job.results.values()) != spec.count:
            detail = f"{job.id} has {spec.count} tasks, but the results {job.results}"
            raise Violation(Invariant.RIGHT_RESULTS, detail)

    def _check_tasks(self, job: Job, indexes: set[int]) -> None:
        tasks = self._system.journal.tasks(job.number, range(max(indexes) + 1))
        found = {task.index for task in tasks}
        if len(indexes) != job.spec.count or not (
            found == indexes or (job.cancel and found < indexes)
        ):
            detail = f"{job.id} had the tasks {sorted(found)}, not {sorted(indexes)}"
            raise Violation(Invariant.RIGHT_RESULTS, detail)
        for task in tasks:
            used_up = task.failures == job.spec.retries or job.id in self.cancelled
            if task.outcome is Outcome.FAILED and not used_up:
                detail = f"{task.id} failed with retries left"
                raise Violation(Invariant.RETRIES_ONLY_FOR_FAILURES, detail)
            if task.failures and not self._may_fail(job)[1]:
                detail = f"{task.id} used a retry through no fault of its own"
                raise Violation(Invariant.RETRIES_ONLY_FOR_FAILURES, detail)
