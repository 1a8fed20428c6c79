"""Warns of the queues through which a user can get around `isolation.run_as_submitter`."""

from raykorn.protocol.launch import LaunchConfig
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.queues.properties import resolve_tree

QUEUES_NAMED = 5


def warnings(config: LaunchConfig, queues: PartitionConfig) -> list[str]:
    if not config.isolation.run_as_submitter:
        return []
    allowing = [path for path, queue in resolve_tree(queues).items() if queue.allows_ray_programs]
    if not allowing:
        return []
    some = ", ".join(allowing[:QUEUES_NAMED])
    more = f" and {len(allowing) - QUEUES_NAMED} more" if len(allowing) > QUEUES_NAMED else ""
    return [
        "a Ray program holds Ray's token, so whoever can submit one can run anything as the nodes'"
        f" own user; `raykorn.ray: disabled` is not set for {some}{more}"
    ]
