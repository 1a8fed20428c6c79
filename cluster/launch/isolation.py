"""Warns of the queues through which a user can get around `isolation.run_as_submitter`."""

from raykorn.protocol.errors import first_few
from raykorn.protocol.launch import LaunchConfig
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.queues.properties import resolve_tree


def warnings(config: LaunchConfig, queues: PartitionConfig) -> list[str]:
    if not config.isolation.run_as_submitter:
        return []
    allowing = [path for path, queue in resolve_tree(queues).items() if queue.allows_ray_programs]
    if not allowing:
        return []
    return [
        "a Ray program holds Ray's token, so whoever can submit one can run anything as the nodes'"
        f" own user; `raykorn.ray: disabled` is not set for {first_few(allowing)}"
    ]
