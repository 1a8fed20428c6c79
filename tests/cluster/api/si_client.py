"""A resource manager on a real gRPC channel."""

import json
import queue
import time
from itertools import count

import grpc
import yaml

from raykorn.cluster.tools.replay import Manager
from raykorn.protocol import messages as m
from raykorn.protocol import si
from raykorn.protocol.resources import GPU, MILLI

OWN = {
    "name": "own",
    "queues": [{"name": "root", "submitacl": "*", "queues": [{"name": "default"}]}],
}
CAUSES = {2: m.Cause.TIMEOUT, 3: m.Cause.PREEMPTED, 4: m.Cause.REPLACED}
BARRIERS = {  # an item that is refused, and the field that says so
    si.NODE: ("nodes", "nodeID", "rejected"),
    si.APPLICATION: ("new", "applicationID", "rejected"),
    si.ALLOCATION: ("allocations", "allocationKey", "rejectedAllocations"),
}


def resource(amounts):
    return {"resources": {n: {"value": a // MILLI if n == GPU else a} for n, a in amounts.items()}}


class Client:
    def __init__(self, cluster, id="rm", token=None):
        self.id = id
        options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
        self.channel = grpc.insecure_channel(cluster.get("/status")["grpc_address"], options)
        self._metadata = [("authorization", f"Bearer {token or cluster.state.token.read_text()}")]
        self._requests = {name: queue.SimpleQueue() for name in si.STREAMS}
        self._serial = count()
        self.responses = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for requests in self._requests.values():
            requests.put(None)
        self.channel.close()

    def register(self, config=""):
        request = si.message("RegisterResourceManagerRequest")(rmID=self.id, config=config)
        call = self.channel.unary_unary(f"/{si.SERVICE}/RegisterResourceManager")
        call(request.SerializeToString(), metadata=self._metadata)

    def send(self, stream, **fields):
        if stream not in self.responses:
            decode = si.message(f"{stream}Response").FromString
            call = self.channel.stream_stream(f"/{si.SERVICE}/Update{stream}", None, decode)
            requests = iter(self._requests[stream].get, None)
            self.responses[stream] = call(requests, metadata=self._metadata)
        request = si.message(f"{stream}Request")(rmID=self.id, **fields)
        self._requests[stream].put(request.SerializeToString())

    def catch_up(self, stream):
        """All that the core has said on this stream, once it has read all that was sent there."""
        field, name, answer = BARRIERS[stream]
        mark = f"barrier-{next(self._serial)}"
        nowhere = (
            {"attributes": {"si/node-partition": "-"}}
            if stream == si.NODE
            else {"partitionName": "-"}
        )
        self.send(stream, **{field: [{name: mark, **nowhere}]})
        heard, passed = [], False
        while not passed:
            for described, items in next(self.responses[stream]).ListFields():
                for item in items:
                    if described.name == answer and getattr(item, name) == mark:
                        passed = True
                    else:
                        heard.append((described.name, item))
        return heard


class OverGrpc(Manager):
    """Plays a scenario in a partition of its own, with reloads and look-ups over REST."""

    def __init__(self, cluster, client, config):
        super().__init__()
        self._cluster, self._client, self._partition = cluster, client, client.id
        client.register(self._renamed(config))

    def _renamed(self, config):
        (partition,) = yaml.safe_load(config)["partitions"]
        return json.dumps({"partitions": [OWN, partition | {"name": self._partition}]})

    def _reload(self, text):
        body = json.dumps({"text": self._renamed(text)})
        status, _, _ = self._cluster.http("PUT", "/v1/config", body)
        self._reload_ok = {200: True, 400: False}[status]

    def _send(self, message):
        send, here = self._client.send, {"partitionName": self._partition}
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

    def _settle(self, seconds):
        until, quiet = time.monotonic() + seconds, 0
        while quiet < 2 or time.monotonic() < until:
            heard = [one for stream in si.STREAMS[::-1] for one in self._client.catch_up(stream)]
            for field, item in heard:
                if message := self._translate(field, item):
                    self._hear(message)
            quiet = 0 if heard else quiet + 1
            if quiet >= 2 and seconds:
                time.sleep(0.1)  # the scenario itself asks for time to pass
        return []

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
                path = f"/ws/v1/partition/{self._partition}/application/{item.applicationID}"
                found = json.loads(self._cluster.http("GET", path)[2])
                return m.Accepted(item.applicationID, found["queueName"])
        return None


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
