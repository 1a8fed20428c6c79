"""A job as users describe it, in a file or a request, and how that becomes a `Spec`.

Each option is defined in `options.py`. This file has what concerns several options at once:
groups, options that conflict, and the few that `Spec` stores in a combined form.
"""

from pathlib import Path
from typing import Any

from pydantic import Field, model_validator
from typing_extensions import Self

from raykorn.protocol.errors import BadInput
from raykorn.protocol.jobs import DEFAULT_WINDOW, Group, Spec
from raykorn.protocol.option_fields import with_options
from raykorn.protocol.option_types import Quantity
from raykorn.protocol.options import COMMAND, MAX_GANG, MAX_TASKS, OPTIONS
from raykorn.protocol.resources import CPU, GPU, MEMORY, MILLI, nonzero
from raykorn.protocol.schema import Model, Report, Text
from raykorn.protocol.units import parse_amount
from raykorn.protocol.yamlfile import Document, read_text

MAX_GROUPS = 64

_GROUP_OPTIONS = {name: o for name, o in ({"command": COMMAND} | OPTIONS).items() if o.per_group}
_WHOLE_JOB_OPTIONS = {name: option for name, option in OPTIONS.items() if not option.per_group}

# These have no field of their own in `Spec`. The first three are part of `resources`, a Ray
# program is a job with `bundles`, and an export is an `environment`. Every other option is passed
# to `Spec` by its name.
_COMBINED_OPTIONS = {"cpu", "memory", "gpu", "ray", "export"}


@with_options(_GROUP_OPTIONS)
class TaskSettings(Model):
    """The options that a group may set. A job's own values are the defaults of its groups."""

    command: list[str]
    count: int
    cpu: int
    memory: int | None
    gpu: int
    resources: dict[str, str]

    def group_fields(self, default_memory: int) -> dict[str, Any]:
        """These settings as keyword arguments of `Group`."""
        standard = {CPU: self.cpu, MEMORY: self.memory or default_memory, GPU: self.gpu}
        custom = {name: parse_amount(name, amount) for name, amount in self.resources.items()}
        resources = nonzero(standard | custom)
        if not resources:
            raise BadInput("a task must ask for some resource")
        fields = self.model_dump(include=_GROUP_OPTIONS.keys() - _COMBINED_OPTIONS)
        return fields | {"resources": resources, "limit_memory": self.memory is not None}


class GroupEntry(TaskSettings):
    """One kind of task in a job. What it leaves out comes from the job."""

    name: Text = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$", description="Its RAYKORN_GROUP.")
    leader: bool = Field(False, description="When this group succeeds, stop the rest and succeed.")

    def to_group(self, job: TaskSettings, default_memory: int) -> Group:
        inherited = job.model_dump(include=set(_GROUP_OPTIONS))
        own = self.model_dump(include=set(_GROUP_OPTIONS), exclude_unset=True)
        settings = TaskSettings.model_construct(**_override(inherited, own))
        return Group(name=self.name, leader=self.leader, **settings.group_fields(default_memory))


@with_options(_WHOLE_JOB_OPTIONS)
class JobFile(TaskSettings):
    """A Raykorn job."""

    groups: list[GroupEntry] = Field(
        [], max_length=MAX_GROUPS, description="Several kinds of task, such as driver and workers."
    )
    gang: bool | None
    torch: bool
    export: bool | None
    pty: bool
    retries: int
    ray: bool
    bundles: int | None
    same: str
    prefer_same: str
    cwd: str
    working_dir: str
    max_running: int | None
    after: list[str]
    after_failure: list[str]

    @property
    def is_gang(self) -> bool:
        return bool(self.groups or self.torch) if self.gang is None else self.gang

    @property
    def task_count(self) -> int:
        return sum(group.count for group in self.groups) or self.count

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if conflicts := self._conflicts():
            raise ValueError("; ".join(conflicts))
        return self

    def _conflicts(self) -> list[str]:
        found = []
        if not self.command and not self.groups:
            found.append("a command is required")
        if not self.command and not all(group.command for group in self.groups):
            found.append("a command is required for each group")
        if len({group.name for group in self.groups}) < len(self.groups):
            found.append("two groups have the same name")
        if self.groups and self.count > 1:
            found.append("with groups, each group has its own count")
        if not self.is_gang and any(group.leader for group in self.groups):
            found.append("only a gang can have a leader")
        if self.is_gang and self.task_count > MAX_GANG:
            found.append(f"a gang has at most {MAX_GANG} members")
        if self.task_count > MAX_TASKS:
            found.append(f"a job has at most {MAX_TASKS:,} tasks")
        if self.bundles and not self.ray:
            found.append("bundles are for a Ray program; set ray too")
        if self.ray and (self.is_gang or self.groups):
            found.append("a Ray program cannot be a gang; give it bundles")
        if self.torch and (self.groups or not self.is_gang):
            found.append("torch is for a gang of like members, so it takes count and no groups")
        if self.torch and self.gpu % MILLI:
            found.append("with torch, each member needs whole GPUs")
        if self.pty and self.retries:
            found.append("a job with a terminal is not retried")
        if self.is_gang and self.max_running and self.max_running < self.task_count:
            found.append("a gang's tasks all run at once, so max_running cannot be below its count")
        for id in sorted(set(self.after) & set(self.after_failure)):
            found.append(f"{id} cannot both succeed and fail; after_any waits for either")
        if self.same and self.prefer_same:
            found.append("choose one of same and prefer_same")
        if (self.same or self.prefer_same) and not (self.is_gang or self.ray):
            found.append("only a gang or a Ray program has nodes to keep together")
        if self.cwd and self.working_dir:
            found.append("choose one of cwd and working_dir")
        return found

    def spec(self, default_memory: int, submitted_from: str = "", call: str = "") -> Spec:
        """The job as the journal stores it."""
        groups = [entry.to_group(self, default_memory) for entry in self.groups]
        first = groups[0] if groups else Group(**self.group_fields(default_memory))
        fields = self.model_dump(include=OPTIONS.keys() - _COMBINED_OPTIONS)
        fields.update(
            command=first.command,
            resources=first.resources,
            limit_memory=first.limit_memory,
            count=self.task_count,
            groups=groups,
            gang=self.is_gang,
            bundles=(self.bundles or 1) if self.ray else 0,
            pty=DEFAULT_WINDOW if self.pty else None,
            submitted_from=submitted_from,
            call=call,
        )
        return Spec(**fields)


def read_job_file(path: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """Check a job file, and return its keys and unparsed values with `overrides` applied."""
    document = Document(read_text(path), str(path))
    if isinstance(document.data, dict):
        # The file may be incomplete without these, so it is checked with them.
        completing = overrides.keys() & {"command", "ray", "gang", "torch"}
        document.data |= {key: overrides[key] for key in completing}
    report = Report(document)
    job = report.validate(JobFile)
    report.conclude()

    fields: dict[str, Any] = document.data
    folders = {"cwd": job.cwd, "working_dir": job.working_dir}
    for key, folder in folders.items():
        if overrides.keys() & folders.keys():  # a job has one folder, so either flag replaces both
            fields.pop(key, None)
        elif folder:
            fields[key] = str(path.absolute().parent / folder)
    return _override(fields, overrides)


def _override(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Mappings such as `env` are merged key by key. Any other value is replaced."""
    merged = dict(fields)
    for name, value in overrides.items():
        merged[name] = (fields.get(name) or {}) | value if isinstance(value, dict) else value
    return merged


def json_schema() -> dict[str, Any]:
    """The schema of job files, as `raykorn schema` prints it."""
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **published(JobFile.model_json_schema()),
        "anyOf": [{"required": ["command"]}, {"required": ["groups"]}],
    }


def published(schema: dict[str, Any]) -> dict[str, Any]:
    """Remove defaults and quantities' bounds, which are in our units rather than the user's."""
    for model in (schema, *schema.get("$defs", {}).values()):
        for name, field in model["properties"].items():
            hidden = ["title", "default"]
            if name in OPTIONS and isinstance(OPTIONS[name].type, Quantity):
                hidden += ["maximum", "le"]
            for key in hidden:
                field.pop(key, None)
    return schema
