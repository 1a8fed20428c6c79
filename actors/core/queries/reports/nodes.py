"""Nodes and their utilization, in the JSON of YuniKorn's REST API."""

from raykorn.actors.core.history.recorded_partition import RecordedPartition
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.queries.reports.common import (
    PAGE_SIZE,
    amounts,
    percentages,
    present,
    request_info,
)
from raykorn.actors.core.queries.views import held
from raykorn.protocol.actor_calls import Json
from raykorn.protocol.errors import NotFound, quote
from raykorn.protocol.resources import GPU, MILLI, nonzero, total


def page(source: RecordedPartition, after: str) -> list[Json]:
    """The first nodes whose names follow `after`. It is empty at the end."""
    by_name, ledger = source.state.nodes.by_name, source.state.ledger
    described: list[Json] = []
    size = 0
    for name in sorted(name for name in by_name if name > after):
        described.append(_describe(source, node := by_name[name]))
        size += 1 + len(ledger.requests_on(node)) + len(node.foreign)
        if size >= PAGE_SIZE:
            break
    return described


def one(source: RecordedPartition, name: str) -> Json:
    if (node := source.state.nodes.by_name.get(name)) is None:
        raise NotFound(f"no node {quote(name)}")
    return _describe(source, node)


def deciles(source: RecordedPartition) -> dict[str, list[list[str]]]:
    """For each resource, the nodes that are up to a tenth used, up to two tenths, and so on."""
    nodes = source.state.nodes
    found: dict[str, list[list[str]]] = {
        n: [[] for _ in range(10)] for n in nonzero(nodes.capacity)
    }
    for node in nodes.by_name.values():
        for name, capacity in nonzero(node.capacity).items():
            used = capacity - node.free[name]
            tenths = -(-used * 10 // capacity)  # rounded up
            found[name][min(max(tenths - 1, 0), 9)].append(node.name)
    return found


def utilization(source: RecordedPartition) -> list[Json]:
    return [
        {
            "type": resource,
            "utilization": [
                present(
                    {
                        "bucketName": f"{10 * n}-{10 * n + 10}%",
                        "numOfNodes": len(names) or None,
                        "nodeNames": names,
                    }
                )
                for n, names in enumerate(buckets)
            ],
        }
        for resource, buckets in deciles(source).items()
    ]


def _describe(source: RecordedPartition, node: Node) -> Json:
    granted = [request for request in source.state.ledger.requests_on(node) if request.granted]
    holder = source.state.nodes.reserved_for(node)
    free = {name: node.free[name] for name in node.capacity}
    if GPU in free:
        free[GPU] -= free[GPU] % MILLI  # only whole GPUs count as available
    fields = {
        "nodeID": node.name,
        "hostName": node.labels.get("si.io/hostname", node.name),
        "rackName": node.labels.get("si.io/rackname", "/rack-default"),
        "attributes": node.labels,
        "capacity": amounts(node.capacity),
        "allocated": amounts(held(granted)),
        "occupied": amounts(total(one.shape.resources for one in node.foreign.values())),
        "available": amounts(free, zeros=True),
        "utilized": percentages(held(granted), node.capacity),
        "allocations": list(map(request_info, granted)),
        "foreignAllocations": [_foreign_info(node, key) for key in node.foreign],
        "schedulable": node.schedulable,
        "isReserved": holder is not None,
        "reservations": [holder.key] if holder else [],
    }
    return present(fields)


def _foreign_info(node: Node, key: str) -> Json:
    shape, _, tags = node.foreign[key]
    fields = {"allocationKey": key, "nodeId": node.name, "resource": amounts(shape.resources)}
    return fields | present({"allocationTags": tags})
