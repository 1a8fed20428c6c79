"""The state that the parts of the pod shim share."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from raykorn.actors.shim.pods.channel import Channel
from raykorn.actors.shim.pods.index import CLAIM, Index, Key
from raykorn.actors.shim.pods.recorder import Recorder
from raykorn.actors.shim.pods.storage_catalog import Catalog
from raykorn.actors.store.records import Job, Task
from raykorn.protocol import messages as m
from raykorn.protocol.kubernetes.app_record import AppRecord, as_annotations
from raykorn.protocol.kubernetes.backend import Command
from raykorn.protocol.kubernetes.objects import Namespace, Pod, PriorityClass
from raykorn.protocol.kubernetes.task_groups import TaskGroup
from raykorn.protocol.resources import LARGEST, Resources

# Work that may be long. It yields after each small step, and the turn may end there. No input is
# applied until it has finished, so what it iterates over does not change. Run it with `yield from`.
Steps = Iterator[None]


@dataclass(eq=False)
class App:
    """The pods that share an application id. As in YuniKorn, a real pod is not a placeholder."""

    id: str
    pods: dict[str, "ManagedPod"] = field(default_factory=dict)  # by uid, placeholders included
    real_pods: dict[str, "ManagedPod"] = field(default_factory=dict)  # the same, without those
    request: m.AddApp | None = None  # what the core was sent; None until then
    job: Job | None = None  # its record in the journal, from the time that `request` is sent
    accepted: bool = False  # the core has placed it in a queue
    failure: tuple[str, str] | None = None  # the reason and message that its waiting pods fail with
    # It is removed with its last pod. New pods with its id wait, and then form a new application.
    ending: bool = False
    # What its pods are told of it, for recovery. It is filled in when `request` is sent.
    record: AppRecord = field(default_factory=lambda: AppRecord(0.0, ""))
    held: Resources = field(default_factory=dict)  # the sum of its pods' `held`
    finished_pods: list[Pod] = field(default_factory=list)  # from recovery, until it is accepted

    originator: Pod | None = None  # the pod that defines its gang and owns the placeholders
    groups: list[TaskGroup] = field(default_factory=list)  # its gang's; empty if it has none
    declared_groups: list[TaskGroup] = field(default_factory=list)  # even once it has given up
    # The placeholder pods that should exist, by namespace/name. The value is the pod's manifest, or
    # is empty if the pod is not to be created again.
    placeholders: dict[str, bytes] = field(default_factory=dict)
    bound_placeholders: set[str] = field(default_factory=set)  # those on a node that exists
    placeholders_requested: bool = False  # the placeholder manager has been asked to create them
    reserving: bool = False  # its real pods are held until every placeholder is bound

    def note_holding(self, managed: "ManagedPod") -> None:
        """Count what the core has allocated to the pod now, which may be a new peak."""
        new = managed.ask.resources if managed.ask and managed.ask.node else {}
        if new == managed.held:
            return
        for name, amount in managed.held.items():
            self.held[name] -= amount
        for name, amount in new.items():
            self.held[name] = held = self.held.get(name, 0) + amount
            self.record.peak[name] = min(max(held, self.record.peak.get(name, 0)), LARGEST)
        managed.held = new


@dataclass(eq=False)
class ManagedPod:
    """A pod that names this scheduler, and what the shim has done about it."""

    pod: Pod  # as the API server last showed it
    app: App
    is_placeholder: bool
    task: Task | None = None  # its record in the journal, once its application has a job
    ask: m.Ask | None = None  # what the core holds for it
    held: Resources = field(default_factory=dict)  # what its application has counted of that
    granted_node: str = ""  # where it is being bound to; cleared if the bind fails
    unbound_claims: list[str] = field(default_factory=list)  # its own bind waits for these
    used_placeholder: bool = False  # it has taken a placeholder's place
    bind_failure: str = ""  # why its last bind failed
    failed_nodes: tuple[str, ...] = ()  # where its latest binds did
    back_off_until: float = 0.0  # it is not asked for before this time, after a failed bind
    eviction_reason: str = ""  # set once the core has evicted it

    @property
    def node(self) -> str:
        """The node that it is bound to, or is being bound to."""
        return self.pod.spec.node_name or self.granted_node

    def record_annotations(self) -> dict[str, str]:
        return as_annotations(self.app.record, self.pod, self.used_placeholder)


class State:
    def __init__(
        self,
        scheduler_name: str,
        core: Channel,
        placeholder_manager: Channel,
        commands: list[Command],
        recorder: Recorder,
    ) -> None:
        self._scheduler_name = scheduler_name  # the `schedulerName` of our pods
        self.core = core
        self.placeholder_manager = placeholder_manager
        self.commands = commands  # for the API server, gathered for the next turn
        self.recorder = recorder
        self.options: dict[str, str] = {}  # the ConfigMap's settings other than the queues
        self.paused = False  # the scheduler is stopping, so nothing more is bound

        # What `configuration.py` holds back.
        self.is_configured = True  # if not, no application is sent to the core
        self.config_error = ""  # why it is not
        self.held_apps: dict[App, str] = {}  # those whose queues are not in force yet, and why

        # The cache of the API server's objects.
        self.pods: dict[str, Pod] = {}  # by uid: every bound pod, and our own unbound ones
        self.pods_with: Index[Key, str] = Index()  # their uids, by node, label and so on
        self.nodes: dict[str, m.SetNode] = {}  # by name, as the core was told of them
        self.nodes_with: Index[tuple[str, str], str] = Index()  # their names, by label
        self.namespaces: dict[str, Namespace] = {}  # by name
        self.priority_classes: dict[str, PriorityClass] = {}  # by name
        self.storage = Catalog()

        # What the shim has made of them.
        self.apps: dict[str, App] = {}  # by id
        self.managed: dict[str, ManagedPod] = {}  # by uid
        self.by_key: dict[str, ManagedPod] = {}  # those that have an ask, by its key
        self.foreign: dict[str, m.SetForeign] = {}  # by uid: bound pods that have no ask
        # By id: what recovery has found of the earlier pods of an application that goes on.
        self.finished_pods: dict[str, tuple[AppRecord, list[Pod]]] = {}

        # What this round or the next must reconcile. These are sets that keep their order.
        self.dirty_pods: dict[str, None] = {}  # uids
        self.dirty_apps: dict[App, None] = {}

    @property
    def now(self) -> float:
        return self.recorder.now

    def is_ours(self, pod: Pod) -> bool:
        return pod.spec.scheduler_name == self._scheduler_name

    def mark_dirty(self, app: App) -> Steps:
        """Have this application and all its pods reconciled."""
        self.dirty_apps[app] = None
        yield from self.mark_pods_dirty(app.pods)

    def mark_claims_dirty(self, paths: Iterable[str]) -> Steps:
        """Have the pods that use these claims reconciled."""
        for path in paths:
            yield from self.mark_pods_dirty(self.pods_with[CLAIM, path])
            yield

    def mark_pods_dirty(self, uids: Iterable[str]) -> Steps:
        for uid in uids:
            self.dirty_pods[uid] = None
            yield
