"""A job as users describe it, in a file or a request."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator

from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.jobs import Spec, job_id, parse_id
from raykorn.protocol.resources import CPU, GPU, MEMORY, MILLI, canonical, nonzero
from raykorn.protocol.schema import Bytes, Cpus, Gpus, Model, Report, Seconds, Text
from raykorn.protocol.units import parse_amount
from raykorn.protocol.yamlfile import Document, read_text

MAX_TASKS = 10_000_000
MAX_GANG = 4096
MAX_AMOUNT = 2**50  # a whole gang's total must still fit 64 bits


def _variable(name: str) -> str:
    if not name or "=" in name:
        raise ValueError(f"{quote(name)} cannot name an environment variable")
    return name


def _whole_job(text: str) -> str:
    number, index = parse_id(text)
    if index is not None:
        raise ValueError(f"{quote(text)} is a task; name its job")
    return job_id(number)


Short = Annotated[Text, Field(max_length=256)]


class JobFile(Model):
    command: list[Text] = Field(min_length=1)
    name: Short = ""
    queue: Annotated[Text, Field(max_length=4096)] = ""
    cpu: Cpus = Field(MILLI, le=MAX_AMOUNT)
    memory: Bytes | None = Field(None, le=MAX_AMOUNT)
    gpu: Gpus = Field(0, le=MAX_AMOUNT)
    resources: dict[Short, Text] = Field({}, max_length=64)
    count: int = Field(1, ge=1, le=MAX_TASKS)
    gang: bool = False
    priority: int = Field(0, ge=-(2**31), lt=2**31)
    grace: Seconds = 30.0
    time_limit: Seconds | None = Field(None, gt=0)
    retries: int = Field(0, ge=0, le=1000)
    after: list[Annotated[Text, AfterValidator(_whole_job)]] = Field([], max_length=1000)
    env: dict[Annotated[Text, AfterValidator(_variable)], Text] = {}
    selector: dict[Short, Short] = Field({}, max_length=64)
    tags: dict[Short, Short] = Field({}, max_length=64)
    cwd: Text = ""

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

    @field_validator("gang")
    @classmethod
    def _bounded_gang(cls, gang: bool, info: Any) -> bool:
        if gang and info.data.get("count", 1) > MAX_GANG:
            raise ValueError(f"a gang has at most {MAX_GANG} members")
        return gang

    @field_validator("tags")
    @classmethod
    def _no_quota_tags(cls, tags: dict[str, str]) -> dict[str, str]:
        if any(name.lower().startswith("namespace.resource") for name in tags):
            raise ValueError("a job cannot set its own queue's quota")
        return tags

    def spec(self, default_memory: int, submitted_from: str = "") -> Spec:
        own = {CPU: self.cpu, MEMORY: self.memory or default_memory, GPU: self.gpu}
        others = {name: parse_amount(name, amount) for name, amount in self.resources.items()}
        if not (resources := nonzero(own | others)):
            raise BadInput("a task must ask for some resource")
        fields = self.model_dump(exclude={"cpu", "memory", "gpu", "resources"})
        return Spec(resources=resources, submitted_from=submitted_from, **fields)


def read_job_file(path: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """A checked file's fields, still as typed, under the options given beside it."""
    document = Document(read_text(path), str(path))
    if isinstance(document.data, dict) and "command" in overrides:
        document.data["command"] = overrides["command"]
    report = Report(document)
    job = report.validate(JobFile)
    report.conclude()
    fields: dict[str, Any] = document.data
    if job.cwd:
        fields["cwd"] = str(path.absolute().parent / job.cwd)
    for name, value in overrides.items():
        fields[name] = (fields.get(name) or {}) | value if isinstance(value, dict) else value
    return fields
