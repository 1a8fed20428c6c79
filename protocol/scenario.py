"""A scenario for `raykorn replay`, as docs/what-if.md describes it."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from raykorn.protocol.schema import Model, Report, Text
from raykorn.protocol.units import LONGEST, parse_quota
from raykorn.protocol.yamlfile import Document, read_text

MAX_ASKS = 1_000_000


def _parse_amounts(quantities: dict[str, Any]) -> dict[str, int]:
    return {name: parse_quota(name, str(text)) for name, text in quantities.items()}


Amounts = Annotated[dict[Text, Any], AfterValidator(_parse_amounts)]
Counts = dict[Text, int]


class AddNode(Model):
    op: Literal["add_node"]
    id: Text
    resources: Amounts
    drained: bool = False


class ResizeNode(Model):
    op: Literal["resize_node"]
    id: Text
    resources: Amounts


class ById(Model):
    """A step that needs only the id of a node or an application."""

    op: Literal["drain_node", "undrain_node", "remove_node", "remove_app"]
    id: Text


class AddApp(Model):
    op: Literal["add_app"]
    id: Text
    user: Text
    groups: list[Text] = []
    queue: Text = ""
    tags: dict[Text, Text] = {}
    force: bool = False
    placeholder_ask: Amounts = {}
    gang_style: Literal["hard", "soft"] = "soft"
    timeout: float = Field(900, gt=0, le=LONGEST)


class Ask(Model):
    op: Literal["ask"]
    app: Text
    prefix: Text
    count: int = Field(ge=0, le=MAX_ASKS)
    resources: Amounts
    priority: int = 0
    task_group: Text = ""
    placeholder: bool = False
    allow_preempt_self: bool = True
    allow_preempt_other: bool = True
    required_node: Text = ""
    node: Text = ""


class Release(Model):
    op: Literal["release"]
    app: Text
    keys: list[Text] = []
    prefix: Text = ""
    count: int = Field(0, ge=0)


class AddForeign(Model):
    op: Literal["add_foreign"]
    key: Text
    node: Text
    resources: Amounts


class RemoveForeign(Model):
    op: Literal["remove_foreign"]
    key: Text


class ReloadConfig(Model):
    op: Literal["reload_config"]
    config: Text


class Wait(Model):
    op: Literal["wait"]
    seconds: float = Field(ge=0, le=LONGEST)


class Expect(Model):
    op: Literal["expect"]
    accepted: dict[Text, bool] = {}
    queue: dict[Text, Text] = {}
    state: dict[Text, Text] = {}
    allocations: Counts = {}
    placeholders: Counts = {}
    prefix_allocations: Counts = {}
    queue_allocations: Counts = {}
    node_allocations: Counts = {}
    node_spread: list[int] | None = None
    preempted: Counts = {}
    reload_ok: bool | None = None


Step = (
    AddNode
    | ResizeNode
    | ById
    | AddApp
    | Ask
    | Release
    | AddForeign
    | RemoveForeign
    | ReloadConfig
    | Wait
    | Expect
)


class Scenario(Model):
    name: Text = ""
    about: Text = ""
    config: Text
    steps: list[Annotated[Step, Field(discriminator="op")]]


def read_scenario(path: Path) -> Scenario:
    """JSON is read as YAML, which it is a subset of, so that errors have line numbers."""
    text = read_text(path)
    if path.suffix.lower() == ".json":
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    report = Report(Document(text, str(path)))
    scenario = report.validate(Scenario)
    report.conclude()
    return scenario
