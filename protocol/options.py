"""The one definition of a job's options.

Each entry of `JobOptions` becomes a flag of `submit` and `run`, an argument of `Client.submit` and
`Client.executor`, a key of the job file and of the API's body, and a property of the JSON schema.
`JobFile.spec` stores its value in the field of `jobs.Spec` that has the same name, and fails if
there is none.

Every client command imports this module, so it must not import pydantic.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, TypedDict, get_args, get_type_hints

from raykorn.protocol.errors import quote
from raykorn.protocol.jobs import job_id, parse_id
from raykorn.protocol.option_types import (
    Arguments,
    Duration,
    Folder,
    Integer,
    ListOf,
    MapOf,
    Option,
    Quantity,
    Switch,
    Text,
)
from raykorn.protocol.resources import CPU, GPU, MEMORY, MILLI, canonical
from raykorn.protocol.units import parse_amount

MAX_TASKS = 10_000_000
MAX_GANG = 4096
MAX_AMOUNT = 2**50  # a whole gang's total must still fit 64 bits
MIN_MEMORY = 2**19  # anything less is a number whose unit was forgotten

SHORT_TEXT = Text(max_length=256)
RESOURCE_PANEL = "Resources of each task"

Amount = float | str  # a number, or text with a unit
PathName = str | os.PathLike[str]


def parse_variable_name(name: str) -> str:
    if not name or "=" in name:
        raise ValueError(f"{quote(name)} cannot name an environment variable")
    return name


def _parse_job_id(text: str) -> str:
    number, index = parse_id(text)
    if index is not None:
        raise ValueError(f"{quote(text)} is a task; name its job")
    return job_id(number)


JOB_IDS = ListOf(Text(parse=_parse_job_id), max_length=1000)


def _check_memory(amount: int) -> None:
    if amount < MIN_MEMORY:
        raise ValueError(f"{amount} bytes is too little to run in; add a unit, as in 4Gi")


def _check_gpu(amount: int) -> None:
    if amount > MILLI and amount % MILLI:
        raise ValueError("ask for whole GPUs, or for a fraction of one")


def _check_custom_resources(resources: dict[str, str]) -> None:
    for name, amount in resources.items():
        if option := {CPU: "cpu", MEMORY: "memory", GPU: "gpu"}.get(canonical(name)):
            raise ValueError(f"{quote(name)} has its own option, {option}")
        if not re.fullmatch(r"[\w./:-]+", name):
            raise ValueError(f"{quote(name)} cannot name a resource")
        if parse_amount(name, amount) > MAX_AMOUNT:
            raise ValueError(f"{quote(amount)} is too large")


def _check_tags(tags: dict[str, str]) -> None:
    # As in YuniKorn, these tags set the quota of a queue that a placement rule creates.
    if any(name.lower().startswith("namespace.resource") for name in tags):
        raise ValueError("a job cannot set its own queue's quota")


class JobOptions(TypedDict, total=False):
    """Each option's name, the type that Python callers pass, and its definition.

    `--help` lists them in this order.
    """

    name: Annotated[
        str,
        Option(SHORT_TEXT, default="", metavar="NAME", help="A name to show in lists."),
    ]
    queue: Annotated[
        str,
        Option(
            Text(max_length=4096),
            default="",
            metavar="QUEUE",
            help="A leaf queue, such as root.ml. Placement rules may choose another.",
        ),
    ]
    count: Annotated[
        int,
        Option(
            Integer(at_least=1, at_most=MAX_TASKS),
            default=1,
            metavar="N",
            help="How many tasks run the command (1).",
            per_group=True,
            for_executor=False,
        ),
    ]
    gang: Annotated[
        bool,
        Option(
            Switch(),
            default=None,
            help="Start all the tasks together, or none.",
            description="Start all the tasks together, or none. The default with groups.",
            for_executor=False,
        ),
    ]
    torch: Annotated[
        bool,
        Option(
            Switch(),
            default=False,
            help="A gang whose members see what torchrun gives its workers.",
            for_executor=False,
        ),
    ]
    same: Annotated[
        str,
        Option(
            SHORT_TEXT,
            default="",
            metavar="LABEL",
            help="A gang's nodes must all have the same value of this label.",
        ),
    ]
    prefer_same: Annotated[
        str,
        Option(
            SHORT_TEXT,
            default="",
            metavar="LABEL",
            help="A gang's nodes have the same value of this label, if capacity allows.",
        ),
    ]
    priority: Annotated[
        int,
        Option(
            Integer(at_least=-(2**31), below=2**31),
            default=0,
            metavar="N",
            help="Higher goes first (0).",
        ),
    ]
    after: Annotated[
        Sequence[str],
        Option(
            JOB_IDS,
            default=[],
            metavar="JOB",
            help="Wait until this job has succeeded.",
            description="Jobs that must succeed first.",
        ),
    ]
    after_any: Annotated[
        Sequence[str],
        Option(
            JOB_IDS,
            default=[],
            metavar="JOB",
            help="Wait until this job has ended, in any way.",
            description="Jobs that must end first, in any way.",
        ),
    ]
    after_failure: Annotated[
        Sequence[str],
        Option(
            JOB_IDS,
            default=[],
            metavar="JOB",
            help="Run only if this job fails.",
            description="Jobs that must fail first.",
        ),
    ]
    hold: Annotated[
        bool,
        Option(Switch(), default=False, help="Start nothing until `raykorn release`."),
    ]
    max_running: Annotated[
        int,
        Option(
            Integer(at_least=1, at_most=MAX_TASKS),
            default=None,
            metavar="N",
            help="At most this many of its tasks run at once.",
            for_executor=False,
        ),
    ]
    retries: Annotated[
        int,
        Option(
            Integer(at_least=0, at_most=1000),
            default=0,
            metavar="N",
            help="How many times a failed task runs again (0).",
        ),
    ]
    time_limit: Annotated[
        Amount,
        Option(
            Duration(allow_zero=False),
            default=None,
            metavar="TIME",
            help="Stop an attempt after this time, such as 90s, 1h30m, 01:30:00 or 1-12:00:00.",
        ),
    ]
    grace: Annotated[
        Amount,
        Option(
            Duration(),
            default=30.0,
            metavar="TIME",
            help="The time from SIGTERM to SIGKILL (30s).",
        ),
    ]
    env: Annotated[
        Mapping[str, str],
        Option(
            MapOf(Text(parse=parse_variable_name), Text()),
            default={},
            metavar="K=V",
            help="Set an environment variable; K alone passes on yours.",
            description="Environment variables.",
            per_group=True,
        ),
    ]
    export: Annotated[
        bool,
        Option(
            Switch(can_be_negated=True),
            default=None,
            help="Give tasks your environment and virtualenv. The cluster sets the default.",
        ),
    ]
    pty: Annotated[
        bool,
        Option(
            Switch(),
            default=False,
            help="For run: give the first task a terminal, connected to yours.",
            for_executor=False,
        ),
    ]
    cwd: Annotated[
        PathName,
        Option(
            Folder(),
            default="",
            metavar="DIR",
            help="The folder to run in (the current one, if the node has it).",
            description="The folder to run in, on the node.",
        ),
    ]
    working_dir: Annotated[
        PathName,
        Option(
            Folder(),
            default="",
            metavar="DIR",
            help="Upload this folder, and run in a copy of it.",
        ),
    ]
    ray: Annotated[
        bool,
        Option(
            Switch(),
            default=False,
            help="A Ray program: confine its tasks and actors to what it is granted.",
        ),
    ]
    bundles: Annotated[
        int,
        Option(
            Integer(at_least=1, at_most=MAX_GANG),
            default=None,
            metavar="N",
            help="A Ray program gets this many times the resources, on any nodes (1).",
        ),
    ]
    tags: Annotated[
        Mapping[str, str],
        Option(
            MapOf(SHORT_TEXT, SHORT_TEXT, max_length=64),
            default={},
            flag="--tag",
            metavar="K=V",
            help="For the tag placement rule.",
            check=_check_tags,
        ),
    ]
    cpu: Annotated[
        Amount,
        Option(
            Quantity(CPU, at_most=MAX_AMOUNT),
            default=MILLI,
            metavar="N",
            help="CPUs for each task: 2, 0.5 or 500m (1).",
            panel=RESOURCE_PANEL,
            per_group=True,
        ),
    ]
    memory: Annotated[
        Amount,
        Option(
            Quantity(MEMORY, at_most=MAX_AMOUNT),
            default=None,
            metavar="SIZE",
            help="Memory for each task: 4G, 4GB or 4GiB. A task that uses more is killed.",
            panel=RESOURCE_PANEL,
            check=_check_memory,
            per_group=True,
        ),
    ]
    gpu: Annotated[
        Amount,
        Option(
            Quantity(GPU, at_most=MAX_AMOUNT),
            default=0,
            metavar="N",
            help="Whole GPUs, or a fraction of one.",
            panel=RESOURCE_PANEL,
            check=_check_gpu,
            per_group=True,
        ),
    ]
    resources: Annotated[
        Mapping[str, Amount],
        Option(
            MapOf(SHORT_TEXT, Text(), max_length=64),
            default={},
            flag="--resource",
            metavar="NAME=N",
            help="Any other resource that nodes declare.",
            panel=RESOURCE_PANEL,
            check=_check_custom_resources,
            per_group=True,
        ),
    ]
    selector: Annotated[
        Mapping[str, str],
        Option(
            MapOf(SHORT_TEXT, SHORT_TEXT, max_length=64),
            default={},
            metavar="K=V",
            help="Only nodes with this label.",
            description="Only nodes with these labels.",
            panel=RESOURCE_PANEL,
            per_group=True,
        ),
    ]
    exclude: Annotated[
        Sequence[str],
        Option(
            ListOf(SHORT_TEXT, max_length=1000),
            default=[],
            metavar="NODE",
            help="Not on this node.",
            description="Not on these nodes.",
            panel=RESOURCE_PANEL,
        ),
    ]


# `JobOptions` as a table, for the code that derives the rest from it.
OPTIONS: dict[str, Option] = {
    name: get_args(annotation)[1]
    for name, annotation in get_type_hints(JobOptions, include_extras=True).items()
}

# The command is a key of the job file too, but a positional argument of `submit`.
COMMAND = Option(
    Arguments(),
    default=[],
    metavar="-- COMMAND...",
    help="A program and its arguments; no shell is involved.",
    per_group=True,
)
