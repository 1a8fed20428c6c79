"""A partition and its placement rules, in the JSON of YuniKorn's REST API."""

from collections import Counter

from raykorn.actors.core.history.recorded_partition import RecordedPartition
from raykorn.actors.core.policies.ordering import DEFAULT_NODE_WEIGHTS
from raykorn.actors.core.policies.placement.chain import DEFAULT_RULES
from raykorn.actors.core.queries.reports.common import amounts, percentages, present
from raykorn.actors.core.queries.views import held
from raykorn.protocol.actor_calls import Json
from raykorn.protocol.queues.config import Rule


def summary(source: RecordedPartition) -> Json:
    state, config = source.state, source.state.config
    charged = sum(len(state.ledger.requests_on(node)) for node in state.nodes)
    used = Counter(state.tree.root.used) - Counter(held(state.nominated))
    return {
        "name": config.name,
        "state": "Active",
        "capacity": present(
            {
                "capacity": amounts(state.nodes.capacity),
                "usedCapacity": amounts(used),
                "utilization": percentages(used, state.nodes.capacity),
            }
        ),
        "nodeSortingPolicy": {
            "type": config.node_policy,
            "resourceWeights": config.node_weights or DEFAULT_NODE_WEIGHTS,
        },
        "applications": {
            **Counter(str(app.state) for app in state.apps.values()),
            "total": len(state.apps),
        },
        "totalContainers": charged - len(state.nominated),
        "totalNodes": len(state.nodes.by_name),
        "preemptionEnabled": config.preemption,
        "quotaPreemptionEnabled": config.quota_preemption,
    }


def rules(source: RecordedPartition) -> list[Json]:
    active = source.state.config.rules or DEFAULT_RULES
    recovery = {"name": "recovery", "parameters": {"queue": "root.@recovery@"}}
    return [*map(_rule, active), recovery]


def _rule(rule: Rule) -> Json:
    value = {"fixed": "queue", "tag": "tagName"}.get(rule.name)
    parameters = {"create": str(rule.create).lower()} | ({value: rule.value} if value else {})
    filter: Json = {}
    for kind, names in (("user", rule.filter.users), ("group", rule.filter.groups)):
        if names:
            filter |= present({f"{kind}List": names.listed, f"{kind}Exp": names.pattern})
    if filter or not rule.filter.allow:
        filter["type"] = "allow" if rule.filter.allow else "deny"
    parent = _rule(rule.parent) if rule.parent else None
    return present(
        {"name": rule.name, "parameters": parameters, "filter": filter, "parentRule": parent}
    )
