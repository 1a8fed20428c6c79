"""The changes that users and operators make in a run. Each is lost if the shim is down."""

from functools import partial
from itertools import count

from raykorn.actors.shim.jobs.configuration import ReloadRequest
from raykorn.actors.shim.jobs.machine import Shim
from raykorn.cluster.tools.simulator.hosts import System
from raykorn.cluster.tools.simulator.invariants import Invariant, Violation
from raykorn.cluster.tools.simulator.users import Users
from raykorn.cluster.tools.simulator.workload import LEAVES, NODES
from raykorn.protocol.controls import Action, Control, DrainRequest, Target, Update
from raykorn.protocol.jobs import Requester
from raykorn.protocol.queues.config import PartitionConfig

OPERATOR = "operator"


class Changer:
    def __init__(self, system: System, users: Users) -> None:
        self._system = system
        self._clock = system.clock
        self._random = system.clock.random
        self._users = users
        self._tickets = (f"change-{number}" for number in count())

    def cancel(self) -> None:
        if job := self._users.some_job():
            self._users.cancelled.add(job.id)
            self._control("cancel", job.user, Target(job.number, self._some_index()))

    def hold(self) -> None:
        """The release follows, sometimes before the core has heard of the hold."""
        if job := self._users.some_job():
            user, target = self._random.choice([job.user, OPERATOR]), Target(job.number)
            self._control("hold", user, target)
            delay = self._random.choice([0, 0.01, 1, 8])
            self._clock.after(delay, partial(self._control, "release", user, target))

    def requeue(self) -> None:
        if job := self._users.some_job():
            self._control("requeue", OPERATOR, Target(job.number, self._some_index(), True))

    def update(self) -> None:
        if (job := self._users.some_job()) is None:
            return
        choose = self._random.choice
        update = Update(
            job.number,
            Requester(job.user),
            priority=choose([None, None, 0, 5, 9]),
            time_limit=choose([None, None, 2.0, 10.0, 60.0]),
            queue=choose([None, choose([*LEAVES, "root.made"])]),
            max_running=choose([None, None, 0, 1, 4]),
        )
        self._system.fault("update", update)
        self._users.on_answer[ticket := next(self._tickets)] = partial(self._check_update, update)
        self._users.call_shim(lambda shim: shim.update(ticket, update, self._clock.now))

    def drain(self) -> None:
        node, delay = self._random.choice(list(NODES)), self._random.choice([None, 3, 8, 20, 45])
        at = delay and self._clock.now + delay
        self._system.fault("drain" if at is None else "drain at a set time", node)
        self._drain(DrainRequest(node, True, OPERATOR, "maintenance", at))

    def reload(self, config: PartitionConfig) -> None:
        self._users.call_shim(lambda shim: shim.reload(ReloadRequest("reload", config, "")))

    def undo_all(self) -> None:
        """Release every job and undrain every node, so that all work can finish."""
        journal = self._system.journal
        for job in journal.jobs(finished=False):
            if job.held_by:
                self._control("release", OPERATOR, Target(job.number, as_admin=True))
        for node in settings.drains if (settings := journal.settings()) else ():
            self._drain(DrainRequest(node, False, OPERATOR))

    def _some_index(self) -> int | None:
        return self._random.choice([None, None, 0, 2])

    def _control(self, action: Action, user: str, target: Target) -> None:
        control = Control(next(self._tickets), action, user, [target])
        self._system.fault(action, target)
        self._users.call_shim(lambda shim: shim.control(control, self._clock.now))

    def _drain(self, request: DrainRequest) -> None:
        self._users.call_shim(partial(Shim.drain, ticket="", request=request, now=self._clock.now))

    def _check_update(self, update: Update, answer: object) -> None:
        """The history is checked, as a later update in the same commit may have undone this one."""
        if answer and isinstance(answer, list):
            events = self._system.journal.events.latest_of(update.job, None, 100)
            if not any(", ".join(answer) in event.text for _, event in events):
                raise Violation(Invariant.CHANGE_NEVER_LOST, f"{update} was answered {answer}")
