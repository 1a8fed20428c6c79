"""A resource manager on a real gRPC channel."""

import queue
from itertools import count

import grpc

from raykorn.protocol import si
from raykorn.protocol.resources import GPU, MILLI

# The partition of the built-in shim, which every configuration must keep.
OWN = {
    "name": "own",
    "queues": [{"name": "root", "submitacl": "*", "queues": [{"name": "default"}]}],
}
# A barrier is an item that is always rejected, so its rejection shows how far the core has read.
# For each stream: the request's field, the item's id, and the response's field.
BARRIERS = {
    si.NODE: ("nodes", "nodeID", "rejected"),
    si.APPLICATION: ("new", "applicationID", "rejected"),
    si.ALLOCATION: ("allocations", "allocationKey", "rejectedAllocations"),
}


def resource(amounts):
    """The interface counts whole GPUs, where we count thousandths."""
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
        """Wait until the core has read all that was sent on a stream, and return its responses."""
        field, name, answer = BARRIERS[stream]
        mark = f"barrier-{next(self._serial)}"
        nowhere = (
            {"attributes": {"si/node-partition": "-"}}
            if stream == si.NODE
            else {"partitionName": "-"}
        )
        self.send(stream, **{field: [{name: mark, **nowhere}]})
        received, passed = [], False
        while not passed:
            for described, items in next(self.responses[stream]).ListFields():
                for item in items:
                    if described.name == answer and getattr(item, name) == mark:
                        passed = True
                    else:
                        received.append((described.name, item))
        return received
