from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.queries.reports.common import (
    amounts,
    percentages,
    present,
    request_info,
)
from raykorn.actors.core.queries.views import held
from raykorn.actors.core.recorded_partition import RecordedPartition
from raykorn.protocol.actor_calls import Json
from raykorn.protocol.errors import NotFound, quote
from raykorn.protocol.resources import GPU, MILLI, nonzero, total


def all_nodes(source: RecordedPartition) -> list[Json]:
    return [_describe(node) for _, node in sorted(source.state.nodes.by_name.items())]


def one(source: RecordedPartition, name: str) -> Json:
    if (node := source.state.nodes.by_name.get(name)) is None:
        raise NotFound(f"no node {quote(name)}")
    return _describe(node)


def deciles(source: RecordedPartition) -> dict[str, list[list[str]]]:
    """For each resource, the nodes that are up to a tenth used, up to two tenths, and so on."""
    nodes = source.state.nodes
    found: dict[str, list[list[str]]] = {
        n: [[] for _ in range(10)] for n in nonzero(nodes.capacity)
    }
    for node in nodes.by_name.values():
        for name, most in nonzero(node.capacity).items():
            tenths = -((node.free[name] - most) * 10 // most)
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


def _describe(node: Node) -> Json:
    granted = [request for request in node.requests.values() if request.granted]
    free = {name: node.free[name] for name in node.capacity}
    if GPU in free:
        free[GPU] -= free[GPU] % MILLI
    fields = {
        "nodeID": node.name,
        "hostName": node.labels.get("si.io/hostname", node.name),
        "rackName": node.labels.get("si.io/rackname"),
        "attributes": node.labels,
        "capacity": amounts(node.capacity),
        "allocated": amounts(held(granted)),
        "occupied": amounts(total(shape.resources for shape, _ in node.foreign.values())),
        "available": amounts(free, zeros=True),
        "utilized": percentages(held(granted), node.capacity),
        "allocations": list(map(request_info, granted)),
        "foreignAllocations": [
            {"allocationKey": key, "nodeId": node.name, "resource": amounts(shape.resources)}
            for key, (shape, _) in node.foreign.items()
        ],
        "schedulable": node.schedulable,
        "isReserved": node.reserved_for is not None,
        "reservations": [node.reserved_for.key] if node.reserved_for else [],
    }
    return present(fields)
