"""One partition of a resource manager: translates si.v1's items to the core's messages and back."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from raykorn.actors.core.history.recorded_partition import RecordedPartition
from raykorn.actors.core.history.recorder import History
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.scheduling.applications import TIMED_OUT
from raykorn.protocol import messages as m
from raykorn.protocol import si
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.resources import GPU, MILLI, Resources, nonzero

# The values of si.v1's NodeInfo.ActionFromRM and TerminationType.
CREATE, UPDATE, DRAIN, DECOMMISSION, UNDRAIN, CREATE_DRAINED = range(1, 7)
STOPPED_BY_RM, TIMEOUT = 1, 2
TERMINATIONS = {m.Cause.TIMEOUT: TIMEOUT, m.Cause.PREEMPTED: 3, m.Cause.REPLACED: 4}
MAX_GPUS = 1024  # in one node or ask, because the core keeps a count for each device


class SiPartition:
    def __init__(
        self, config: PartitionConfig, respond: Callable[[str, str, Any], None], now: float
    ) -> None:
        self.recorded = RecordedPartition(Partition(config), History())
        self.nodes: dict[str, m.SetNode] = {}  # as the partition was last told, by id
        self._respond = respond  # takes a stream, a field of its response, and an item
        self._asks: dict[str, Any] = {}  # the si.v1 item of each live ask, by key
        self._send(m.SnapshotEnd(), now)

    def update_node(self, node: Any, now: float) -> None:
        id, action, capacity = node.nodeID, node.action, si.amounts(node.schedulableResource)
        old, creates = self.nodes.get(id), action in (CREATE, CREATE_DRAINED)
        if not (id and _is_within_bounds(capacity) and CREATE <= action <= CREATE_DRAINED):
            self._reject_node(id, "it needs an id, an action and amounts within bounds")
        elif creates == (old is not None):
            self._reject_node(id, "it exists already" if old else "there is no such node")
        elif action == DECOMMISSION:
            self._send(m.RemoveNode(self.nodes.pop(id).name), now)
        else:
            new = old or m.SetNode(id, capacity, dict(node.attributes), action == CREATE_DRAINED)
            if action == UPDATE and node.HasField("schedulableResource"):
                new = replace(new, capacity=capacity)
            elif action in (DRAIN, UNDRAIN):
                new = replace(new, drained=action == DRAIN)
            self.nodes[id] = new
            self._send(new, now)
            if creates:
                self._respond(si.NODE, "accepted", {"nodeID": id})

    def add_application(self, given: Any, now: float) -> None:
        id, tags = given.applicationID, dict(given.tags)
        force = tags.get("application.create.force", "").lower() == "true"
        app = m.AddApp(
            id,
            user=given.ugi.user or ("nobody" if force else ""),
            groups=list(given.ugi.groups),
            queue=given.queueName,
            tags=tags,
            force=force,
        )
        if total := si.amounts(given.placeholderAsk):
            timeout = max(given.executionTimeoutMilliSeconds, 0) / 1000
            app.task_groups = m.TaskGroups(total, given.gangSchedulingStyle.lower() == "hard")
            app.task_groups.timeout = timeout or app.task_groups.timeout
        if id in self.recorded.state.apps or not (id and app.user):
            reason = "it exists already" if id and app.user else "it needs an id and a user"
            self._respond(si.APPLICATION, "rejected", {"applicationID": id, "reason": reason})
        else:
            self._send(app, now)

    def remove_application(self, id: str, now: float) -> None:
        if app := self.recorded.state.apps.get(id):
            for key in app.requests:
                self._report_release(
                    self._asks.pop(key), STOPPED_BY_RM, "the application was removed"
                )
            self._send(m.RemoveApp(id), now)

    def ask(self, given: Any, now: float) -> None:
        key, tags = given.allocationKey, given.allocationTags
        resources, old = si.amounts(given.resourcePerAlloc), self.recorded.state.requests.get(key)
        if not (key and _is_within_bounds(resources)):
            self._reject_ask(given, "it needs a key, and amounts within bounds")
        elif "foreign" in tags and given.nodeID not in self.nodes:
            self._reject_ask(given, f"there is no node {given.nodeID}")
        elif "foreign" in tags:
            self._send(m.SetForeign(key, given.nodeID, resources, allocation_tags=dict(tags)), now)
        elif old and old.app.id != given.applicationID:
            self._reject_ask(given, f"that key belongs to application {old.app.id}")
        else:
            was_on = old.node.name if old and old.node and old.granted else ""
            ask = m.Ask(
                key, given.applicationID, resources, given.priority, node=was_on or given.nodeID
            )
            if old and (old.shape.resources, was_on) == (nonzero(resources), ask.node):
                return  # a repeat
            ask.required_node = tags.get("yunikorn.apache.org/requiredNode", "")
            ask.task_group, ask.placeholder = given.taskGroupName, given.placeholder
            ask.allocation_tags, ask.originator = dict(tags), given.originator
            ask.preemptible = given.preemptionPolicy.allowPreemptSelf
            ask.may_preempt = given.preemptionPolicy.allowPreemptOther
            if (created := tags.get("creationTime", "")).isascii() and created.isdecimal():
                ask.since = min(float(created), now)
            # If the key exists, this is a resize, or the resource manager has placed it itself.
            self._send(m.Release(key), now)
            self._asks[key] = given
            self._send(ask, now)
            if ask.node and not was_on and key in self._asks:
                self._respond(si.ALLOCATION, "new", given)

    def release(self, given: Any, now: float) -> None:
        """With no key, it releases all of the application's. With no application, a foreign one."""
        key, app = given.allocationKey, self.recorded.state.apps.get(given.applicationID)
        if not given.applicationID:
            self._send(m.RemoveForeign(key), now)
        own = app.requests if app else {}
        keys = list(own) if not key else list(own.keys() & {key})
        confirms = given.terminationType > STOPPED_BY_RM  # it answers an eviction of ours
        for one in keys:
            if (ask := self._asks.pop(one, None)) and not confirms:
                self._report_release(ask, STOPPED_BY_RM, given.message)
            self._send(m.Release(one), now)

    def advance(self, now: float, may_grant: bool) -> None:
        for decision in self.recorded.schedule(now, may_grant):
            self._report(decision, now)

    def _send(self, message: m.Message, now: float) -> None:
        """Its immediate results are reported at once, so that no answer crosses a later request."""
        self.recorded.handle(message, now)
        self.advance(now, may_grant=False)

    def _report(self, decision: m.Message, now: float) -> None:
        match decision:
            case m.Granted() if ask := self._asks.get(decision.key):
                ask.nodeID = decision.node
                self._respond(si.ALLOCATION, "new", ask)
            case m.Evict() if ask := self._asks.get(decision.key):
                self._report_release(ask, TERMINATIONS[decision.cause], decision.by)
            case m.Dropped() if ask := self._asks.pop(decision.key, None):
                if decision.reason == TIMED_OUT:
                    self._report_release(ask, TIMEOUT, decision.reason)
                elif decision.ran:
                    self._report_release(ask, STOPPED_BY_RM, decision.reason)
                else:
                    self._reject_ask(ask, decision.reason)
            case m.Accepted():
                self._respond(si.APPLICATION, "accepted", {"applicationID": decision.app})
            case m.Rejected():
                self._respond(
                    si.APPLICATION,
                    "rejected",
                    {"applicationID": decision.app, "reason": decision.reason},
                )
            case m.AppChanged() if decision.deadline is None:
                change = {"state": decision.state, "stateTransitionTimestamp": int(now * 1e9)}
                self._respond(si.APPLICATION, "updated", {"applicationID": decision.app, **change})

    def _report_release(self, ask: Any, termination: int, text: str) -> None:
        about = {
            name: getattr(ask, name) for name in ("partitionName", "applicationID", "allocationKey")
        }
        self._respond(
            si.ALLOCATION, "released", about | {"terminationType": termination, "message": text}
        )

    def _reject_ask(self, ask: Any, reason: str) -> None:
        about = {"allocationKey": ask.allocationKey, "applicationID": ask.applicationID}
        self._respond(si.ALLOCATION, "rejectedAllocations", about | {"reason": reason})

    def _reject_node(self, id: str, reason: str) -> None:
        self._respond(si.NODE, "rejected", {"nodeID": id, "reason": reason})


def _is_within_bounds(resources: Resources) -> bool:
    return min(resources.values(), default=0) >= 0 and resources.get(GPU, 0) <= MAX_GPUS * MILLI
