"""How slow the simulated cluster is. With none of this, no test could see orders pile up."""

from typing import NamedTuple


class Costs(NamedTuple):
    """In seconds. The control plane does one thing at a time, and so does each node's GPU probe."""

    create: float = 0.0  # a placement group
    remove: float = 0.0
    list_each: float = 0.0  # for each group; a client's first listing has the removed ones too
    probe: float = 0.0  # to learn which GPUs a bundle has
    node_poll: float = 0.0  # from a change of a node's foreign work or drain until it is seen


INSTANT = Costs()
# As measured on Ray 2.61 with two cores. A probe waits for a worker, which may have to start.
LIKE_RAY = Costs(create=1 / 130, remove=1 / 500, list_each=70e-6, probe=0.5, node_poll=1.0)
