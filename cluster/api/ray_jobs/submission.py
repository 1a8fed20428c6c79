"""Turns a request of Ray's Jobs API into one of our jobs."""

import re
import secrets
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace
from pydantic import AfterValidator, Field, ValidationError, model_validator

from raykorn.cluster.api.ray_jobs.packages import SCHEME, Packages
from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.jobfile import JobFile
from raykorn.protocol.jobs import RayJob, Spec
from raykorn.protocol.launch import Defaults
from raykorn.protocol.options import parse_variable_name
from raykorn.protocol.resources import MILLI
from raykorn.protocol.schema import Model, Text, problems

PREFIX = "raykorn."
OPTIONS_IN_METADATA = ("queue", "priority", "cpu", "gpu", "memory", "bundles", "time_limit")
# They reach the entrypoint as one argument and one variable, and Linux allows 128 KiB for each.
MAX_SETTINGS_BYTES = 2**15
MAX_ENTRYPOINT_BYTES = 100_000

Amount = Annotated[float, Field(ge=0, le=2**50)]

# Where the user gave each of our options that does not come from the metadata.
_SOURCES = {"resources": "entrypoint_resources", "selector": "entrypoint_label_selector"}


class RuntimeEnv(Model):
    working_dir: Text = ""
    py_modules: list[Text] = Field([], max_length=100)
    env_vars: dict[Annotated[Text, AfterValidator(parse_variable_name)], Text] = {}
    # Ray's client has checked these three, and Ray checks them again on the node.
    pip: dict[str, Any] | list[Text] = []
    uv: dict[str, Any] | list[Text] = []
    config: dict[str, Any] = {}
    excludes: list[Text] = []  # the client has applied them

    @model_validator(mode="before")
    @classmethod
    def _refuse_the_rest(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if name != "_ray_commit"}
        if others := sorted(given.keys() - cls.model_fields.keys()):
            names = ", ".join(map(quote, others))
            raise ValueError(f"{names} is not supported; only {', '.join(cls.model_fields)} are")
        if given.get("pip") and given.get("uv"):
            raise ValueError("choose one of pip and uv")
        return given


class RaySubmission(Model):
    entrypoint: Text = Field(min_length=1)
    submission_id: Text = ""
    job_id: Text = ""  # the older name of `submission_id`
    runtime_env: RuntimeEnv = Field(default_factory=RuntimeEnv)
    metadata: dict[Text, Text] = {}
    entrypoint_num_cpus: Amount = 0
    entrypoint_num_gpus: Amount = 0
    entrypoint_memory: Amount = 0
    entrypoint_resources: dict[Text, Amount] = {}
    entrypoint_label_selector: dict[Text, Text] = {}


async def to_spec(request: RaySubmission, defaults: Defaults, packages: Packages) -> Spec:
    id = request.submission_id or request.job_id or f"raysubmit_{secrets.token_hex(8)}"
    if not (re.fullmatch(r"[^/?#%]{1,200}", id) and id.isprintable() and id.strip(".")):
        raise BadInput(f"submission_id: {quote(id)} must be 1 to 200 characters, without / ? # %")
    env = request.runtime_env
    given = env.model_dump(exclude_defaults=True)
    if len(msgspec.json.encode([given, request.metadata])) > MAX_SETTINGS_BYTES:
        raise BadInput(f"runtime_env and metadata have at most {MAX_SETTINGS_BYTES // 2**10} KiB")
    if len(request.entrypoint.encode()) > MAX_ENTRYPOINT_BYTES:
        raise BadInput(f"entrypoint: it has at most {MAX_ENTRYPOINT_BYTES:,} bytes")
    spec = _job(request, id, defaults)
    if uri := env.working_dir:
        digest = await packages.digest_of("runtime_env.working_dir", uri, (".zip",))
        spec = replace(spec, working_dir=digest)
    modules = {}
    for uri in env.py_modules:
        digest = await packages.digest_of("runtime_env.py_modules", uri, (".zip", ".whl"))
        modules[uri.removeprefix(SCHEME)] = digest
    return replace(spec, ray_job=RayJob(id, request.metadata, given, modules))


def _job(request: RaySubmission, id: str, defaults: Defaults) -> Spec:
    """The grant is the metadata's or the default, raised to hold the entrypoint's resources."""
    usual = defaults.ray_job
    options: dict[str, Any] = {
        "command": ["/bin/sh", "-c", request.entrypoint],
        "name": id,
        "ray": True,
        "cpu": usual.cpu / MILLI,
        "gpu": usual.gpu / MILLI,
        **usual.model_dump(include={"memory", "bundles", "queue"}),
        "resources": request.entrypoint_resources,
        "selector": _selector(request.entrypoint_label_selector),
        **_options_in(request.metadata),
    }
    job = _validate(options, _SOURCES)
    needs = {
        "cpu": ("entrypoint_num_cpus", request.entrypoint_num_cpus, job.cpu / MILLI),
        "gpu": ("entrypoint_num_gpus", request.entrypoint_num_gpus, job.gpu / MILLI),
        "memory": ("entrypoint_memory", request.entrypoint_memory, job.memory or defaults.memory),
    }
    raised = {name: f"{needed:.3f}" for name, (_, needed, has) in needs.items() if needed > has}
    spec = _validate(options | raised, {name: needs[name][0] for name in raised}).spec(
        defaults.memory
    )
    # Ray only reserves `entrypoint_memory`, and kills nothing for using more.
    return replace(spec, limit_memory=job.memory is not None)


def _options_in(metadata: dict[str, str]) -> dict[str, str]:
    ours = {key.removeprefix(PREFIX): v for key, v in metadata.items() if key.startswith(PREFIX)}
    for name in ours.keys() - OPTIONS_IN_METADATA:
        known = ", ".join(PREFIX + option for option in OPTIONS_IN_METADATA)
        raise BadInput(f"metadata: {quote(PREFIX + name)} is not supported; only {known} are")
    return ours


def _selector(labels: dict[str, str]) -> dict[str, str]:
    for name, value in labels.items():
        if value.startswith(("!", "in(")):
            raise BadInput(
                f"entrypoint_label_selector: {quote(value)} for {quote(name)} is not supported;"
                " give one value"
            )
    return labels


def _validate(options: dict[str, Any], sources: dict[str, str]) -> JobFile:
    """An error names what the user wrote, rather than our option."""
    try:
        return JobFile.model_validate(options)
    except ValidationError as error:
        lines = (
            f"{sources.get(str(place[0]), f'metadata {PREFIX}{place[0]}')}: {cause}"
            for place, cause in problems(error, JobFile)
        )
        raise BadInput("\n".join(lines)) from None
