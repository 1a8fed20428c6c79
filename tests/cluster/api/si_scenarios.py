"""Plays conformance scenarios through the scheduler interface, over gRPC or on a virtual clock."""

import json
import time
from abc import abstractmethod

import yaml

from raykorn.actors.core.si.registry import ResourceManagers
from raykorn.cluster.tools.replay import ScenarioDriver
from raykorn.protocol import messages as m
from raykorn.protocol import si
from raykorn.protocol.errors import BadInput
from raykorn.protocol.queues.load import load_queues
from tests.cluster.api.si_client import OWN, resource
from tests.support import HANG_TIMEOUT

CAUSES = {2: m.Cause.TIMEOUT, 3: m.Cause.PREEMPTED, 4: m.Cause.REPLACED}  # by terminationType


class OverSi(ScenarioDriver):
    """Turns a scenario's messages into the interface's requests, and its responses back."""

    def __init__(self, partition):
        super().__init__()
        self._partition = partition

    @abstractmethod
    def _request(self, stream, **fields): ...

    @abstractmethod
    def _queue_of(self, app):
        """The interface does not say which queue an accepted application is in."""

    def _deliver(self, responses):
        for field, item in responses:
            if message := self._translate(field, item):
                self._receive(message)

    def _send(self, message):
        send, here = self._request, {"partitionName": self._partition}
        match message:
            case m.SetNode():
                node = {
                    "nodeID": message.name,
                    "attributes": {"si/node-partition": self._partition},
                }
                node["schedulableResource"] = resource(message.capacity)
                actions = (1, 2, 3 if message.drained else 5)  # create, resize, drain or undrain
                send(si.NODE, nodes=[node | {"action": action} for action in actions])
            case m.RemoveNode():
                send(si.NODE, nodes=[{"nodeID": message.name, "action": 4}])
            case m.AddApp():
                send(si.APPLICATION, new=[here | _application(message)])
            case m.RemoveApp():
                send(si.APPLICATION, remove=[here | {"applicationID": message.id}])
            case m.Ask():
                send(si.ALLOCATION, allocations=[here | _allocation(message)])
            case m.SetForeign():
                foreign = {"allocationKey": message.key, "allocationTags": {"foreign": "default"}}
                foreign |= {"nodeID": message.node, "resourcePerAlloc": resource(message.resources)}
                send(si.ALLOCATION, allocations=[here | foreign])
            case m.Release() | m.RemoveForeign():
                ask = self._asks.get(message.key)
                release = {"allocationKey": message.key, "applicationID": ask.app if ask else ""}
                send(si.ALLOCATION, releases={"allocationsToRelease": [here | release]})

    def _translate(self, field, item):
        match field, type(item).__name__:
            case "new", _:
                return m.Granted(item.allocationKey, item.nodeID, "", (), "")
            case "released", _ if item.terminationType in CAUSES:
                return m.Evict(item.allocationKey, CAUSES[item.terminationType], "")
            case "released" | "rejectedAllocations", _:
                return m.Dropped(item.allocationKey, "")
            case "updated", _:
                return m.AppChanged(item.applicationID, item.state)
            case _, "RejectedApplication":
                return m.Rejected(item.applicationID, item.reason)
            case _, "AcceptedApplication":
                return m.Accepted(item.applicationID, self._queue_of(item.applicationID))
        return None


class OverGrpc(OverSi):
    """On a real cluster, in a partition of its own. Reloads and look-ups go over REST."""

    def __init__(self, cluster, client, config):
        super().__init__(client.id)
        self._cluster, self._client = cluster, client
        self._timers_due_by = 0.0  # until when a check may wait for the core's timers
        client.register(self._renamed(config))

    def check(self, step):
        """After a `wait` step, a busy core may be late with what its timers do."""
        failures = super().check(step)
        while failures and time.monotonic() < self._timers_due_by:
            time.sleep(0.1)
            self._settle(0)
            failures = super().check(step)
        return failures

    def _renamed(self, config):
        (partition,) = yaml.safe_load(config)["partitions"]
        return json.dumps({"partitions": [OWN, partition | {"name": self._partition}]})

    def _reload(self, text):
        body = json.dumps({"text": self._renamed(text)})
        status, _, _ = self._cluster.http("PUT", "/v1/config", body)
        self._reload_ok = {200: True, 400: False}[status]

    def _request(self, stream, **fields):
        self._client.send(stream, **fields)

    def _queue_of(self, app):
        path = f"/ws/v1/partition/{self._partition}/application/{app}"
        return json.loads(self._cluster.http("GET", path)[2])["queueName"]

    def _settle(self, seconds):
        until, quiet_rounds = time.monotonic() + seconds, 0
        if seconds:
            self._timers_due_by = until + HANG_TIMEOUT / 4
        while quiet_rounds < 2 or time.monotonic() < until:
            responses = [r for stream in si.STREAMS[::-1] for r in self._client.catch_up(stream)]
            self._deliver(responses)
            quiet_rounds = 0 if responses else quiet_rounds + 1
            if quiet_rounds >= 2 and seconds:
                time.sleep(0.3)  # the scenario itself asks for time to pass
        return []


class OnVirtualClock(OverSi):
    """The same bytes, handed to the core's side of the interface in this process."""

    def __init__(self, config):
        super().__init__("default")
        self._now = 1000.0
        self._registry = ResourceManagers()
        self._registry.register("rm", self._partitions(config))
        self._core = self._registry.by_id["rm"]

    def _partitions(self, config):
        return [load_queues(config, "config").partition(self._partition)]

    def _reload(self, text):
        try:
            partitions = self._partitions(text)
            self._registry.check(partitions)
        except BadInput:
            self._reload_ok = False
        else:
            self._registry.reload(partitions, self._now)
            self._reload_ok = True

    def _request(self, stream, **fields):
        request = si.message(f"{stream}Request")(rmID="rm", **fields)
        self._core.update(stream, request.SerializeToString(), self._now)

    def _queue_of(self, app):
        return self._registry.partitions()[self._partition].state.apps[app].queue.path

    def _settle(self, seconds):
        until = self._now + seconds
        while True:
            self._registry.advance(self._now)
            if responses := list(self._take_responses()):
                self._deliver(responses)
            elif (due := self._registry.deadline()) is not None and due <= until:
                self._now = max(self._now, due)
            else:
                self._now = until
                return []

    def _take_responses(self):
        for stream in si.STREAMS[::-1]:
            for data in self._core.take(stream):
                for field, items in si.message(f"{stream}Response").FromString(data).ListFields():
                    yield from ((field.name, item) for item in items)


def _application(app):
    fields = {"applicationID": app.id, "queueName": app.queue}
    fields["ugi"] = {"user": app.user, "groups": app.groups}
    fields["tags"] = app.tags | {"application.create.force": str(app.force)}
    if gang := app.task_groups:
        fields["placeholderAsk"] = resource(gang.total)
        fields["gangSchedulingStyle"] = "Hard" if gang.hard else "Soft"
        fields["executionTimeoutMilliSeconds"] = round(gang.timeout * 1000)
    return fields


def _allocation(ask):
    return {
        "allocationKey": ask.key,
        "applicationID": ask.app,
        "resourcePerAlloc": resource(ask.resources),
        "priority": ask.priority,
        "nodeID": ask.node,
        "taskGroupName": ask.task_group,
        "placeholder": ask.placeholder,
        "allocationTags": {"yunikorn.apache.org/requiredNode": ask.required_node},
        "preemptionPolicy": {
            "allowPreemptSelf": ask.preemptible,
            "allowPreemptOther": ask.may_preempt,
        },
    }
