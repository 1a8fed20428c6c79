"""The keys of queues.yaml."""

from typing import Any

from pydantic import Field, field_validator
from typing_extensions import Self

from raykorn.protocol.resources import LARGEST
from raykorn.protocol.schema import Model, Text

Quantities = dict[Text, Text]


class ResourcesEntry(Model):
    guaranteed: Quantities = {}
    max: Quantities = {}


class LimitEntry(Model):
    limit: Text = ""
    users: list[Text] = []
    groups: list[Text] = []
    maxresources: Quantities = {}
    maxapplications: int | None = Field(None, ge=0, le=LARGEST)


class TemplateEntry(Model):
    maxapplications: int | None = Field(None, ge=0, le=LARGEST)
    properties: dict[Text, Text | None] = {}
    resources: ResourcesEntry = Field(default_factory=ResourcesEntry)


class QueueEntry(TemplateEntry):
    name: Text = ""
    parent: bool | None = None
    adminacl: Text = ""
    submitacl: Text = ""
    childtemplate: TemplateEntry | None = None
    limits: list[LimitEntry] = []
    queues: list[Self] = []


class FilterEntry(Model):
    type: Text = ""
    users: list[Text] = []
    groups: list[Text] = []


class RuleEntry(Model):
    name: Text = ""
    create: bool = False
    value: Text = ""
    filter: FilterEntry = Field(default_factory=FilterEntry)
    parent: Self | None = None


class NodeSortEntry(Model):
    type: Text = ""
    resourceweights: dict[Text, float] = {}


class PreemptionEntry(Model):
    enabled: bool = True
    quotapreemptionenabled: bool = False


class ResolverEntry(Model):
    type: Text = ""


class PartitionEntry(Model):
    name: Text = ""
    queues: list[QueueEntry] | None = None
    placementrules: list[RuleEntry] = []
    limits: list[LimitEntry] = []
    preemption: PreemptionEntry = Field(default_factory=PreemptionEntry)
    nodesortpolicy: NodeSortEntry = Field(default_factory=NodeSortEntry)
    usergroupresolver: ResolverEntry = Field(default_factory=ResolverEntry)

    @field_validator("nodesortpolicy", mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value


class QueuesFile(Model):
    partitions: list[PartitionEntry] = []
    checksum: Text = ""
