"""Stands in for every node's kubelet, and records any node that is overcommitted."""

import http.client
import threading
from collections import Counter
from contextlib import suppress

from tests.cluster.backends.kubernetes.control_plane import PODS, Refused, url_of

ENDS = "test/ends"  # an annotation: the phase that a running pod goes on to


def millicores(quantity):
    return int(quantity[:-1]) if quantity.endswith("m") else int(quantity) * 1000


def holds_capacity(pod):
    return "nodeName" in pod["spec"] and pod["status"]["phase"] in ("Pending", "Running")


class Kubelet:
    def __init__(self, plane):
        self._plane = plane
        self._stopped = threading.Event()
        self.capacity = {}  # millicores, by node
        self.overcommitted = []
        self.bound = {}  # by uid, in the order of their binds
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self):
        self._stopped.set()

    def _run(self):
        while not self._stopped.wait(0.05):
            with suppress(OSError, Refused, ValueError, RecursionError, http.client.HTTPException):
                pods = {}
                for change, found in self._plane.watch(PODS):
                    changed = found if change == "LISTED" else [found]
                    pods |= {pod["metadata"]["uid"]: pod for pod in changed}
                    if change == "DELETED":
                        del pods[found["metadata"]["uid"]]
                        continue
                    self._record_usage(filter(holds_capacity, pods.values()))
                    for pod in changed:
                        self._advance(pod)

    def _record_usage(self, pods):
        used = Counter()
        for pod in pods:
            self.bound.setdefault(pod["metadata"]["uid"], pod)
            for container in pod["spec"]["containers"]:
                requests = container["resources"].get("requests", {})
                used[pod["spec"]["nodeName"]] += millicores(requests.get("cpu", "0"))
        self.overcommitted += [
            (node, n) for node, n in used.items() if n > self.capacity.get(node, n)
        ]

    def _advance(self, pod):
        metadata, phase = pod["metadata"], pod["status"]["phase"]
        if "nodeName" not in pod["spec"]:
            return
        if "deletionTimestamp" in metadata and not holds_capacity(pod):
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
            self._try("DELETE", url_of(pod), options)
        ending = (
            "Failed"
            if "deletionTimestamp" in metadata
            else metadata.get("annotations", {}).get(ENDS)
        )
        if holds_capacity(pod) and (new := ending or "Running") != phase:
            change = {"metadata": {"uid": metadata["uid"]}, "status": {"phase": new}}
            self._try("PATCH", f"{url_of(pod)}/status", change)

    def _try(self, *request):
        try:
            self._plane.text(*request)
        except Refused as error:  # the pod may have changed or gone; other errors restart the watch
            if not any(f'"code":{code}' in str(error) for code in (404, 409, 422)):
                raise
