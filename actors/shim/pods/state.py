"""What the parts of the pod shim share."""

from dataclasses import dataclass, field

from raykorn.actors.runtime.link import Link
from raykorn.actors.shim.pods.mirror import Mirror
from raykorn.actors.store.records import Job, Task
from raykorn.protocol import messages as m
from raykorn.protocol.kubernetes.backend import Command
from raykorn.protocol.kubernetes.objects import Namespace, Pod, PriorityClass, Volume, VolumeClaim
from raykorn.protocol.kubernetes.task_groups import TaskGroup


@dataclass(eq=False)
class App:
    id: str
    members: dict[str, "Member"] = field(default_factory=dict)  # by uid
    real: int = 0  # members that are no placeholders
    request: m.AddApp | None = None  # once the core has been told
    job: Job | None = None
    accepted: bool = False
    failure: tuple[str, str] | None = None  # the reason and message that its waiting pods fail with
    ending: bool = False  # it goes with its last member, and newcomers wait for a successor

    originator: Pod | None = None
    groups: list[TaskGroup] = field(default_factory=list)
    placeholders: dict[str, bytes] = field(default_factory=dict)  # those that should exist
    planned: bool = False  # the missing ones have been asked for
    reserving: bool = False  # its real pods wait for the placeholders


@dataclass(eq=False)
class Member:
    """A pod of ours."""

    pod: Pod
    app: App
    is_placeholder: bool
    task: Task | None = None  # once its application has a job
    ask: m.Ask | None = None  # as the core has it
    binding: str = ""  # the node that it was granted, until the API server shows it there
    pause_until: float = 0.0  # after a bind that failed
    evicted_by: str = ""

    @property
    def node(self) -> str:
        return self.pod.spec.node_name or self.binding


class State:
    def __init__(self, core: Link, manager: Link, commands: list[Command], mirror: Mirror) -> None:
        self.core = core
        self.manager = manager
        self.commands = commands
        self.mirror = mirror
        self.options: dict[str, str] = {}

        self.pods: dict[str, Pod] = {}  # by uid: those that hold room, and ours that want some
        self.nodes: dict[str, m.SetNode] = {}
        self.namespaces: dict[str, Namespace] = {}
        self.classes: dict[str, PriorityClass] = {}
        self.claims: dict[str, VolumeClaim] = {}  # by namespace/name
        self.volumes: dict[str, Volume] = {}

        self.apps: dict[str, App] = {}
        self.members: dict[str, Member] = {}  # by uid
        self.by_key: dict[str, Member] = {}
        self.foreign: dict[str, m.SetForeign] = {}  # by uid

        self.stale: dict[str, None] = {}  # uids
        self.stale_apps: dict[App, None] = {}

    @property
    def now(self) -> float:
        return self.mirror.now

    def touch(self, app: App) -> None:
        self.stale |= dict.fromkeys(app.members)
        self.stale_apps[app] = None
