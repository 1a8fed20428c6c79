"""A checked partition, in the form that the core takes.

The journal stores these, so a new field needs a default.
"""

import re

from msgspec import Struct, field

from raykorn.protocol.resources import Resources

ROOT = "root"
DEFAULT_QUEUE = "root.default"
RECOVERY_QUEUE = "root.@recovery@"
WILDCARD = "*"
MAX_QUEUE_DEPTH = 64

QUEUE_NAME = re.compile(r"[a-zA-Z0-9_:#/@-]{1,64}")
QUEUE_NAME_RULE = "a queue's name has 1 to 64 letters, digits or _ : # / @ -"


class Setting(Struct, frozen=True, omit_defaults=True):
    """The base of all parts of a configuration."""


class Acl(Setting, frozen=True):
    everyone: bool = False
    users: list[str] = []
    groups: list[str] = []

    def admits(self, user: str, groups: list[str]) -> bool:
        return self.everyone or user in self.users or any(name in self.groups for name in groups)


class Limit(Setting, frozen=True):
    """What one user or group may hold in a queue. Zero applications means any number."""

    max: Resources = {}
    max_apps: int = 0


class Template(Setting, frozen=True):
    """What a dynamic leaf starts with."""

    max: Resources = {}
    guaranteed: Resources = {}
    max_apps: int = 0
    properties: dict[str, str] = {}


class QueueConfig(Setting, frozen=True):
    path: str
    leaf: bool = True
    max: Resources = {}
    guaranteed: Resources = {}
    max_apps: int = 0
    properties: dict[str, str] = {}
    submit_acl: Acl = Acl()
    admin_acl: Acl = Acl()
    user_limits: dict[str, Limit] = {}  # by name, or by `*` for all others
    group_limits: dict[str, Limit] = {}
    template: Template | None = None  # for the dynamic leaves below it
    draining: bool = False  # removed from the file, and kept until its jobs end


class Names(Setting, frozen=True):
    """Users or groups, by list or by one RE2 pattern."""

    listed: list[str] = []
    pattern: str = ""


class Filter(Setting, frozen=True):
    """The users and groups that a placement rule applies to, or with `allow` off, skips."""

    allow: bool = True
    users: Names | None = None
    groups: Names | None = None


class Rule(Setting, frozen=True):
    """A placement rule."""

    name: str  # "provided", "user", "fixed" or "tag"
    create: bool = False  # the queue is created if it does not exist
    value: str = ""  # a fixed rule's queue, or a tag rule's tag
    filter: Filter = Filter()
    parent: "Rule | None" = None  # gives the parent of the queue that this rule names


class PartitionConfig(Setting, frozen=True):
    name: str
    queues: list[QueueConfig]  # parents before their children
    rules: list[Rule] = []
    node_policy: str = "fair"  # or "binpacking"
    node_weights: dict[str, float] = field(default_factory=dict)
    preemption: bool = True
    quota_preemption: bool = False
    group_resolver: str = ""  # "os" to use the system's groups


def parent_path(path: str) -> str:
    return path.rpartition(".")[0]


def path_and_ancestors(path: str) -> list[str]:
    """A queue's path and those of all above it, from the root down."""
    names = path.split(".")
    return [".".join(names[:depth]) for depth in range(1, len(names) + 1)]
