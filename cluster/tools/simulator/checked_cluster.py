"""The simulated cluster, with a check of the invariants at each start, signal and removal."""

from collections import Counter
from collections.abc import Callable

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Job, Stage, Task
from raykorn.cluster.backends.simulated.cluster import Client, Node, Process
from raykorn.cluster.tools.simulator.checks import by_device
from raykorn.cluster.tools.simulator.invariants import Invariant, Violation
from raykorn.cluster.tools.simulator.partitions import PartitionedCluster
from raykorn.protocol import backend as b
from raykorn.protocol.jobs import parse_id
from raykorn.protocol.resources import GPU, MILLI, Resources, exceeding
from raykorn.tracing.spans import task_of

# How the reasons for a lost or late node, placement group or placeholder begin.
_BLAME_THE_BACKEND = ("its ", "node ", "Ray did not")


class CheckedCluster(PartitionedCluster):
    """Checks each start and signal against the journal and what runs, not an actor's memory."""

    def __init__(self, emit: Callable[[Client, b.Event], None], journal: Journal) -> None:
        super().__init__(emit)
        self._journal = journal
        self.starts: set[str] = set()  # the keys of all the attempts that have started
        self.removed_externally: set[int] = set()  # the placement groups that a fault has removed
        self.ever_broken: set[str] = set()  # nodes
        self.failed_by_a_node: set[str] = set()  # the ids of jobs that started on a broken one
        self.maxima: dict[str, Resources] = {}  # the most that each queue was ever allowed

    def spawn(self, node: Node, request: b.Start, now: float) -> None:
        if request.key in self.starts:
            raise Violation(Invariant.STARTS_ONCE, f"{request.key} started twice")
        self.starts.add(request.key)
        running = [key for other in self.nodes.values() for key in other.processes]
        if any(task_of(key) == task_of(request.key) for key in running):
            raise Violation(
                Invariant.ONE_ATTEMPT_AT_A_TIME, f"{request.key} started while another attempt runs"
            )
        if node.alive:  # or else it is cut off, and starts a successor that the shim has given up
            self._check_start(node, request)
        if node.is_broken:
            self.failed_by_a_node.add(task_of(request.key).partition(".")[0])
        super().spawn(node, request, now)

    def _check_start(self, node: Node, request: b.Start) -> None:
        job, task = self._records(request.key)
        if job is None or task is None or (task.key, task.node) != (request.key, request.node):
            raise Violation(
                Invariant.COMMIT_BEFORE_COMMAND,
                f"{request.key} started, but the journal does not expect it",
            )
        self._check_held(node, task)
        if job.spec.gang:
            members = self._journal.tasks(job.number, range(job.spec.count))
            if any(member.stage in (Stage.WAITING, Stage.RESERVING) for member in members):
                raise Violation(
                    Invariant.GANG_STARTS_WHOLE, f"{request.key} started before its gang was whole"
                )
        running = [key for other in self.nodes.values() if other.alive for key in other.processes]
        self._check_limits(node, job.queue, [*running, request.key])

    def signal(self, process: Process, now: float) -> None:
        key = process.request.key
        _, task = self._records(key)
        if task is None or task.key != key or task.stage is not Stage.STOPPING:
            raise Violation(
                Invariant.COMMIT_BEFORE_COMMAND,
                f"{key} was signalled, but the journal has it as {task}",
            )
        same_nodes = all(self.nodes[x.node].up.generation == x.generation for x in task.bundles)
        intact = same_nodes and all(self.nodes[name].alive for name in task.nodes)
        if intact and not self.removed_externally and task.reason.startswith(_BLAME_THE_BACKEND):
            raise Violation(Invariant.NO_NEEDLESS_STOP, f"{key} was stopped because {task.reason}")
        super().signal(process, now)

    def remove_group(self, id: int) -> None:
        if id in self.placement_groups and id not in self.removed_externally:
            in_use = {block.id for block in self._journal.blocks()}
            for key in self.nodes[self.placement_groups[id].request.node].processes:
                _, task = self._records(key)
                in_use.add(task.placement_group if task else id)
            if id in in_use and all(node.alive for node in self.placement_groups[id].nodes):
                raise Violation(Invariant.HELD_IN_RAY, f"group {id} was removed while in use")
        super().remove_group(id)

    def _check_held(self, node: Node, task: Task) -> None:
        """Its own group, or else each block that the journal has on its node, really exists."""
        expected = {task.placement_group: [(x.node, x.devices) for x in task.bundles]}
        if not task.placement_group:
            expected = {
                block.id: [(block.node, () if block.device is None else (block.device,))]
                for block in self._journal.blocks()
                if block.generation == node.up.generation
            }
        for id in expected.keys() - self.removed_externally:
            group = self.placement_groups.get(id)
            if group is None or [(n.up.name, gpus) for n, gpus in group.held] != expected[id]:
                raise Violation(Invariant.HELD_IN_RAY, f"{task.key} started without group {id}")

    def _check_limits(self, node: Node, queue: str, keys: list[str]) -> None:
        """A Ray program's bundle holds nothing once its node has been lost."""
        in_queue: Counter[str] = Counter()
        on_node: Counter[str] = Counter()
        for job, task in map(self._records, keys):
            if job is None or task is None:
                continue
            for bundle in task.bundles:
                its_node, resources = self.nodes[bundle.node], job.resources(task)
                if its_node.alive and its_node.up.generation == bundle.generation:
                    in_queue.update(resources if job.queue == queue else {})
                    if its_node is node:
                        on_node.update(resources)
                        on_node.update(by_device(resources, bundle.devices))
        # Once a fault has removed a group, Ray may give its GPU to another.
        gpus = by_device({GPU: MILLI}, () if self.removed_externally else range(len(node.gpus)))
        for what, used, most in (
            (f"queue {queue}", in_queue, self.maxima.get(queue, {})),
            (f"node {node.up.name}", on_node, node.up.capacity | gpus),
        ):
            if exceeding(used, most):
                raise Violation(Invariant.WITHIN_LIMITS, f"{keys[-1]} took {what} to {dict(used)}")

    def _records(self, key: str) -> tuple[Job | None, Task | None]:
        """The journal's job and task for a key. The task may be at another attempt."""
        number, index = parse_id(task_of(key))
        assert index is not None
        tasks = self._journal.tasks(number, range(index, index + 1))
        return self._journal.job(number), tasks[0] if tasks else None
