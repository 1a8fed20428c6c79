"""The requests that change jobs and nodes, for the command line and for `Client`."""

import time
from collections.abc import Callable, Iterator
from urllib.parse import quote as quote_path

import msgspec

from raykorn.cluster.client.api import PAGE, Api, Json, Receipt, canonical_id
from raykorn.cluster.client.export import upload_environment
from raykorn.cluster.client.outage import despite_outage
from raykorn.protocol.controls import Action
from raykorn.protocol.errors import BadInput, RaykornError
from raykorn.protocol.views import ControlView, NodeView

DRAIN_POLL = (0.1, 2.0)  # the first pause of a wait for a drain, and the longest


def job_filters(api: Api, mine: bool, **filters: str | None) -> dict[str, str]:
    """The filters that were given, as the API takes them."""
    given = {name: value for name, value in filters.items() if value is not None}
    for name, value in given.items():
        if not value.strip():  # as from a variable that is not set; the API would match every job
            raise BadInput(f"the filter {name} is empty")
    if mine and "user" in given:
        raise BadInput("choose one of the filters mine and user")
    return given | {"user": api.call("GET", "/whoami")["user"]} if mine else given


def control(api: Api, action: Action, id: str) -> bool:
    """Returns whether anything changed."""
    if action == "cancel":
        return api.cancel(id)
    return bool(api.post_once(f"/jobs/{canonical_id(id)}/{action}", None)["changed"])


def control_many(api: Api, action: Action, ids: list[str], node: str) -> Iterator[ControlView]:
    for first in range(0, len(ids), PAGE):
        body = {"action": action, "ids": ids[first : first + PAGE], "node": node}
        yield from msgspec.convert(api.post_once("/controls", body), list[ControlView])


def update(api: Api, id: str, **values: object) -> list[str]:
    """Returns what changed."""
    body = {name: value for name, value in values.items() if value is not None}
    changes: list[str] = api.call("POST", f"/jobs/{canonical_id(id)}/update", body)["changes"]
    return changes


def rerun(api: Api, id: str, failed: bool) -> Receipt:
    job = api.job_view(id, limit=0)
    body = {"failed": failed, "environment": upload_environment(api, {"export": job.export})}
    receipt: Receipt = api.post_once(f"/jobs/{canonical_id(id)}/rerun", body, timeout=0)
    return receipt


def set_drained(
    api: Api, node: str, drained: bool, reason: str = "", at: float | None = None
) -> Json:
    path = f"/nodes/{quote_path(node, safe='', errors='replace')}/{'' if drained else 'un'}drain"
    reply: Json = api.call("POST", path, {"reason": reason, "at": at})
    return reply


def wait_until_drained(
    api: Api, names: list[str], on_poll: Callable[[list[NodeView]], None] = lambda busy: None
) -> None:
    """Until the drain has begun on each of these nodes that is still there, and no task is left."""
    (pause, longest), wanted = DRAIN_POLL, set(names)
    while True:
        nodes = msgspec.convert(despite_outage(api, api.nodes, lambda: None), list[NodeView])
        busy = [node for node in nodes if node.name in wanted and (node.tasks or not node.drained)]
        for node in busy:
            if node.drain_at is None and not node.drained:
                raise RaykornError(f"node {node.name} has been undrained meanwhile")
        if not busy:
            return
        on_poll(busy)
        time.sleep(pause := min(1.5 * pause, longest))
