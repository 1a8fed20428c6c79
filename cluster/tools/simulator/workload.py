"""Seeded queues and jobs, and the users who submit them and retry until they are answered."""

from collections.abc import Callable
from functools import partial
from random import Random

from msgspec.structs import replace

from raykorn.actors.shim.jobs.configuration import ReloadRequest
from raykorn.actors.shim.jobs.machine import Shim
from raykorn.actors.store.records import Outcome
from raykorn.cluster.tools.simulator.hosts import MachineHost, System
from raykorn.cluster.tools.simulator.invariants import Invariant, Violation
from raykorn.protocol.actor_calls import Receipt
from raykorn.protocol.errors import BadInput
from raykorn.protocol.jobs import CANCELLED, FAILED, FINAL, SUCCEEDED, Group, Spec, parse_id
from raykorn.protocol.messages import SHIM
from raykorn.protocol.queues.config import Acl, Limit, PartitionConfig, QueueConfig, Rule
from raykorn.protocol.resources import CPU, GPU

LEAVES = ("root.a", "root.p.x", "root.p.y")
NODES = {"n1": {CPU: 4000, GPU: 2000}, "n2": {CPU: 4000, GPU: 2000}, "n3": {CPU: 2000}}
# The queue properties that Raykorn adds to YuniKorn's, and the values that runs choose from.
RAYKORN_PROPERTIES = {
    "raykorn.reservation": ["backfill", "backfill", "strict"],
    "raykorn.order": ["default", "smallest-first"],
    "raykorn.order.age": ["5s"],
    "raykorn.fairshare.halflife": ["20s"],
    "raykorn.preemption.priority": ["enabled"],
    "raykorn.preemption.gangs": ["enabled"],
    "raykorn.preemption.minruntime": ["0s", "2s"],
    "raykorn.packing": ["gpu"],
}


def random_queues(random: Random, leaves: tuple[str, ...] = LEAVES) -> PartitionConfig:
    """Every maximum admits the largest job, so that all work can finish."""

    def leaf(path: str) -> QueueConfig:
        return QueueConfig(
            path,
            max=random.choice([{}, {CPU: 4000}, {CPU: 6000}]),
            guaranteed=random.choice([{}, {CPU: 2000}, {CPU: 3000}]),
            max_apps=random.choice([0, 0, 2]),
            properties={
                "preemption.delay": "1s",
                "quota.preemption.delay": "1s",
                "application.sort.policy": random.choice(["fifo", "fair"]),
            },
        )

    limits = random.choice([{}, {"*": Limit({CPU: 6000})}])
    chance = random.choice([0, 0.6, 1])
    properties = {
        name: random.choice(values)
        for name, values in RAYKORN_PROPERTIES.items()
        if random.random() < chance
    }
    root = QueueConfig(
        "root", False, properties=properties, submit_acl=Acl(True), user_limits=limits
    )
    parent = QueueConfig("root.p", False, max=random.choice([{}, {CPU: 6000}]))
    return PartitionConfig(
        "default",
        [root, parent, *map(leaf, leaves)],
        [Rule("provided", create=True)],
        random.choice(["fair", "binpacking"]),
        quota_preemption=True,
    )


def random_job(random: Random, earlier: list[str]) -> Spec:
    gang = random.random() < 0.35
    command = ["sleep", str(random.choice([0, 0.1, 1, 3, 8]))]
    command += [word for word in ("false", "stubborn") if random.random() < 0.15]
    cpu = 1000 if gang else random.choice([500, 1000, 1000, 2000, 4000])
    bundles = 0 if gang else random.choice([0, 0, 0, 1, 3])
    cpu = min(cpu, 1000) if bundles else cpu
    spec = Spec(
        command,
        {CPU: cpu} | random.choice([{}, {}, {GPU: 1000}, {GPU: 500}]),
        queue=random.choice([*LEAVES, "root.made"]),
        count=random.randint(2, 4) if gang else random.choice([1, 1, 3, 6]),
        gang=gang,
        bundles=bundles,
        prefer_same=random.choice(["", "rack"]),
        priority=random.choice([0, 0, 0, 5]),
        grace=2.0,
        time_limit=random.choice([None] * 5 + [2.0, 10.0, 30.0]),
        retries=random.choice([0, 0, 1]),
        after=[random.choice(earlier)] if earlier and random.random() < 0.15 else [],
    )
    if not (gang or bundles) and random.random() < 0.3:  # enough short tasks to get successors
        command[1] = str(random.choice([0, 0.05, 0.2]))
        return replace(spec, count=random.choice([20, 40]))
    if gang and random.random() < 0.3:  # a driver, and workers that run until they are stopped
        driver = Group(command, {CPU: 500}, "driver", leader=True)
        workers = Group(["sleep", "9999"], spec.resources, "worker", spec.count - 1)
        return replace(spec, groups=[driver, workers], time_limit=None)
    return spec


class Users:
    """Submits and cancels jobs, and checks what becomes of them."""

    def __init__(self, system: System) -> None:
        self._system = system
        self._clock = system.clock
        self._random = system.clock.random
        self.unanswered: dict[str, Spec] = {}  # by request: submissions that are being repeated
        self.receipts: dict[str, str] = {}  # by request: the id of the job that was acknowledged
        self._cancelled: set[str] = set()  # the ids of jobs that were cancelled, whole or in part
        self._requests = 0  # how many submissions there have been
        system.answer = self._answer

    def submit(self) -> None:
        self._requests += 1
        request = f"request-{self._requests}"
        self.unanswered[request] = random_job(self._random, list(self.receipts.values()))
        self._try_submitting(request, self._random.choice(["ines", "omar"]))

    def cancel(self) -> None:
        if self.receipts:
            job = self._random.choice(list(self.receipts.values()))
            index = self._random.choice([None, None, 0, 2])
            self._cancelled.add(job)
            self.call_shim(
                lambda shim: shim.cancel(parse_id(job)[0], index, "cancelled", self._clock.now)
            )

    def reload(self, config: PartitionConfig) -> None:
        self.call_shim(lambda shim: shim.reload(ReloadRequest("reload", config, "")))

    def call_shim(self, request: Callable[[Shim], None]) -> None:
        """The request is lost if the shim is down."""
        host, shim = self._system.current[SHIM], self._system.machine(SHIM)
        if isinstance(host, MachineHost) and isinstance(shim, Shim):
            host.loop.on_request(partial(request, shim))

    def _try_submitting(self, request: str, user: str) -> None:
        if spec := self.unanswered.get(request):
            self.call_shim(lambda shim: shim.submit(request, spec, user, [], self._clock.now))
            self._clock.after(1.5, partial(self._try_submitting, request, user))

    def _answer(self, ticket: str, answer: object) -> None:
        self._system.log(f"answer to {ticket}: {answer!r}")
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
        """Each acknowledged job has ended as its own command and its user's cancels decide."""
        journal = self._system.journal
        for id in self.receipts.values():
            job = journal.job(parse_id(id)[0])
            if job is None:
                raise Violation(Invariant.JOB_NEVER_LOST, f"{id} is not in the journal")
            if job.state not in FINAL:
                raise Violation(Invariant.WORK_FINISHES, f"{id} is still {job.state}")
            spec = job.spec
            too_long = float(spec.command[1]) > (spec.time_limit or float("inf"))
            fails = "false" in spec.command or too_long
            allowed = {FAILED} if fails else {SUCCEEDED}
            before = [journal.job(parse_id(other)[0]) for other in spec.after]
            if any(other and other.state != SUCCEEDED for other in before):
                allowed = {CANCELLED}
            if job.state not in allowed | ({CANCELLED} if id in self._cancelled else set()):
                raise Violation(
                    Invariant.RIGHT_RESULTS,
                    f"{id} ended as {job.state} ({job.reason}), not {sorted(allowed)}",
                )
            if sum(job.results.values()) != spec.count:
                raise Violation(
                    Invariant.RIGHT_RESULTS,
                    f"{id} has {spec.count} tasks, but the results {job.results}",
                )
            for task in journal.tasks(job.number, range(spec.count)):
                used_up = task.failures == spec.retries or id in self._cancelled
                if task.outcome is Outcome.FAILED and not used_up:
                    raise Violation(
                        Invariant.RETRIES_ONLY_FOR_FAILURES, f"{task.id} failed with retries left"
                    )
                if task.failures and not fails:
                    raise Violation(
                        Invariant.RETRIES_ONLY_FOR_FAILURES,
                        f"{task.id} used a retry through no fault of its own",
                    )
