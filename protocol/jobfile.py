"""A job as users describe it, in a file or a request."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.jobs import Group, Spec, job_id, parse_id
from raykorn.protocol.resources import CPU, GPU, MEMORY, MILLI, canonical, nonzero
from raykorn.protocol.schema import Bytes, Cpus, Gpus, Model, Report, Scalar, Seconds, Text
from raykorn.protocol.units import parse_amount
from raykorn.protocol.yamlfile import Document, read_text

MAX_TASKS = 10_000_000
MAX_GANG = 4096
MAX_GROUPS = 64
MAX_AMOUNT = 2**50  # a whole gang's total must still fit 64 bits
FOLDERS = ("cwd", "working_dir")
_AS_GIVEN = ["queue", "priority", "grace", "time_limit", "retries", "after", "tags"]
_AS_GIVEN += ["same", "prefer_same"]


def _variable(name: str) -> str:
    if not name or "=" in name:
        raise ValueError(f"{quote(name)} cannot name an environment variable")
    return name


def _whole_job(text: str) -> str:
    number, index = parse_id(text)
    if index is not None:
        raise ValueError(f"{quote(text)} is a task; name its job")
    return job_id(number)


Short = Annotated[Scalar, Field(max_length=256)]
Variable = Annotated[Text, AfterValidator(_variable)]


class Tasks(Model):
    """What a group says of its tasks. Said of a job, it is its groups' default."""

    command: list[Scalar] = Field([], description="A program and its arguments. No shell.")
    count: int = Field(1, ge=1, le=MAX_TASKS, description="How many tasks run the command.")
    cpu: Cpus = Field(MILLI, le=MAX_AMOUNT, description="For each task: 2, 0.5 or 500m.")
    memory: Bytes | None = Field(
        None, le=MAX_AMOUNT, description="For each task: 4G or 4Gi. One that uses more is ended."
    )
    gpu: Gpus = Field(0, le=MAX_AMOUNT, description="Whole GPUs, or a fraction of one.")
    resources: dict[Short, Scalar] = Field(
        {}, max_length=64, description="Any other resources that nodes declare."
    )
    selector: dict[Short, Short] = Field(
        {}, max_length=64, description="Only nodes with these labels."
    )
    env: dict[Variable, Scalar] = Field({}, description="Environment variables.")

    @field_validator("command", mode="before")
    @classmethod
    def _argument_list(cls, command: Any) -> Any:
        if isinstance(command, str):
            raise ValueError("must be a list, such as [python, train.py] or [sh, -c, '...']")
        return command

    @field_validator("memory")
    @classmethod
    def _has_a_unit(cls, amount: int | None) -> int | None:
        if amount is not None and amount < 2**20 // 2:
            raise ValueError(f"{amount} bytes is too little to run in; add a unit, as in 4Gi")
        return amount

    @field_validator("gpu")
    @classmethod
    def _whole_or_part_of_one(cls, amount: int) -> int:
        if amount > MILLI and amount % MILLI:
            raise ValueError("ask for whole GPUs, or for a fraction of one")
        return amount

    @field_validator("resources")
    @classmethod
    def _other_resources(cls, resources: dict[str, str]) -> dict[str, str]:
        for name, amount in resources.items():
            if option := {CPU: "cpu", MEMORY: "memory", GPU: "gpu"}.get(canonical(name)):
                raise ValueError(f"{quote(name)} has its own option, {option}")
            if not re.fullmatch(r"[\w./:-]+", name):
                raise ValueError(f"{quote(name)} cannot name a resource")
            if parse_amount(name, amount) > MAX_AMOUNT:
                raise ValueError(f"{quote(amount)} is too large")
        return resources

    def _as_group(self, name: str, default_memory: int, leader: bool = False) -> Group:
        own = {CPU: self.cpu, MEMORY: self.memory or default_memory, GPU: self.gpu}
        others = {name: parse_amount(name, amount) for name, amount in self.resources.items()}
        if not (resources := nonzero(own | others)):
            raise BadInput("a task must ask for some resource")
        limited = self.memory is not None
        return Group(
            self.command, resources, name, self.count, self.env, self.selector, limited, leader
        )


class GroupEntry(Tasks):
    name: Text = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$", description="Its RAYKORN_GROUP.")
    leader: bool = Field(False, description="When this group succeeds, stop the rest and succeed.")

    def under(self, job: Tasks, default_memory: int) -> Group:
        own = {field: getattr(self, field) for field in self.model_fields_set}
        for field in ("resources", "selector", "env"):
            own[field] = getattr(job, field) | getattr(self, field)
        return job.model_copy(update=own)._as_group(self.name, default_memory, self.leader)


class JobFile(Tasks):
    """A Raykorn job."""

    name: Short = Field("", description="A name to show in lists.")
    queue: Scalar = Field("", max_length=4096, description="A leaf queue, such as root.ml.")
    groups: list[GroupEntry] = Field(
        [], max_length=MAX_GROUPS, description="Several kinds of task, such as driver and workers."
    )
    gang: bool | None = Field(None, description="All tasks or none. The default with groups.")
    ray: bool = Field(False, description="A Ray program, confined to what it is granted.")
    bundles: int | None = Field(
        None, ge=1, le=MAX_GANG, description="A Ray program gets this many times the resources."
    )
    same: Short = Field("", description="A node label, of which a gang's nodes have one value.")
    prefer_same: Short = Field("", description="Likewise, but only if there is room.")
    priority: int = Field(0, ge=-(2**31), lt=2**31, description="Higher goes first.")
    grace: Seconds = Field(30.0, description="From SIGTERM to SIGKILL.")
    time_limit: Seconds | None = Field(None, gt=0, description="For each attempt: 90s, 1h30m.")
    retries: int = Field(0, ge=0, le=1000, description="How often a failed task runs again.")
    after: list[Annotated[Scalar, AfterValidator(_whole_job)]] = Field(
        [], max_length=1000, description="Jobs that must succeed first."
    )
    tags: dict[Short, Short] = Field({}, max_length=64, description="For placement rules.")
    cwd: Text = Field("", description="A folder on the node.")
    working_dir: Text = Field("", description="A folder to upload, and to run in a copy of.")

    @field_validator("tags")
    @classmethod
    def _no_quota_tags(cls, tags: dict[str, str]) -> dict[str, str]:
        if any(name.lower().startswith("namespace.resource") for name in tags):
            raise ValueError("a job cannot set its own queue's quota")
        return tags

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        self.gang = bool(self.groups) if self.gang is None else self.gang
        names = [group.name for group in self.groups]
        mute = not (self.command or (self.groups and all(g.command for g in self.groups)))
        leaders = sum(group.leader for group in self.groups)
        together, several = self.same or self.prefer_same, self.gang or self.ray
        conflicts = {
            "a command is required" + " for each group" * bool(self.groups): mute,
            "two groups have the same name": len(set(names)) < len(names),
            "with groups, each group has its own count": self.groups and self.count > 1,
            "only a gang can have a leader": leaders and not self.gang,
            f"a gang has at most {MAX_GANG} members": self.gang and self._size > MAX_GANG,
            f"a job has at most {MAX_TASKS:,} tasks": self._size > MAX_TASKS,
            "bundles are for a Ray program; set ray too": self.bundles and not self.ray,
            "a Ray program is no gang; give it bundles": self.ray and (self.gang or self.groups),
            "choose one of same and prefer_same": self.same and self.prefer_same,
            "only a gang or a Ray program has nodes to keep together": together and not several,
            "choose one of cwd and working_dir": self.cwd and self.working_dir,
        }
        if found := [conflict for conflict, present in conflicts.items() if present]:
            raise ValueError("; ".join(found))
        return self

    @property
    def _size(self) -> int:
        return sum(group.count for group in self.groups) or self.count

    def spec(self, default_memory: int, submitted_from: str = "", call: str = "") -> Spec:
        groups = [group.under(self, default_memory) for group in self.groups]
        first = groups[0] if groups else self._as_group(self.name, default_memory)
        plain = self.model_dump(include={*_AS_GIVEN, *FOLDERS})
        return Spec(
            *(first.command, first.resources, self.name, self._size, self.env, self.selector),
            limit_memory=first.limit_memory,
            groups=groups,
            gang=bool(self.gang),
            bundles=(self.bundles or 1) * self.ray,
            submitted_from=submitted_from,
            call=call,
            **plain,
        )


def read_job_file(path: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """A checked file's fields, still as typed, under the options given beside it."""
    document = Document(read_text(path), str(path))
    if isinstance(document.data, dict):
        document.data |= {key: overrides[key] for key in ("command", "ray") if key in overrides}
    report = Report(document)
    job = report.validate(JobFile)
    report.conclude()
    fields: dict[str, Any] = document.data
    for key in FOLDERS:
        if overrides.keys() & FOLDERS:
            fields.pop(key, None)
        elif folder := getattr(job, key):
            fields[key] = str(path.absolute().parent / folder)
    for name, value in overrides.items():
        fields[name] = (fields.get(name) or {}) | value if isinstance(value, dict) else value
    return fields


def json_schema() -> dict[str, Any]:
    needs = [{"required": ["command"]}, {"required": ["groups"]}]
    schema = published(JobFile.model_json_schema())
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "anyOf": needs}


def published(schema: dict[str, Any]) -> dict[str, Any]:
    """Without defaults, or bounds on amounts: they are in our own units."""
    for part in (schema, *schema.get("$defs", {}).values()):
        for name, field in part["properties"].items():
            bounds = ("maximum", "le") * (name in ("cpu", "gpu", "memory"))
            for key in ("title", "default", *bounds):
                field.pop(key, None)
    return schema
