"""Stands in for every node's kubelet, and witnesses that no node is ever overcommitted."""

import http.client
import threading
from collections import Counter
from contextlib import suppress

from tests.cluster.kubernetes.plane import PODS, Refused, url_of

ENDS = "test/ends"  # an annotation: the phase that a running pod goes on to


def millicores(quantity):
    return int(quantity[:-1]) if quantity.endswith("m") else int(quantity) * 1000


def holds_room(pod):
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
            with suppress(OSError, Refused, ValueError, http.client.HTTPException):
                pods = {}
                for change, found in self._plane.watch(PODS):
                    changed = found if change == "LISTED" else [found]
                    pods |= {pod["metadata"]["uid"]: pod for pod in changed}
                    if change == "DELETED":
                        del pods[found["metadata"]["uid"]]
                        continue
                    self._witness(filter(holds_room, pods.values()))
                    for pod in changed:
                        self._tend(pod)

    def _witness(self, pods):
        used = Counter()
        for pod in pods:
            self.bound.setdefault(pod["metadata"]["uid"], pod)
            for container in pod["spec"]["containers"]:
                requests = container["resources"].get("requests", {})
                used[pod["spec"]["nodeName"]] += millicores(requests.get("cpu", "0"))
        self.overcommitted += [
            (node, n) for node, n in used.items() if n > self.capacity.get(node, n)
        ]

    def _tend(self, pod):
        about, phase = pod["metadata"], pod["status"]["phase"]
        if "nodeName" not in pod["spec"]:
            return
        if "deletionTimestamp" in about and not holds_room(pod):
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": about["uid"]}}
            self._try("DELETE", url_of(pod), options)
        ending = (
            "Failed" if "deletionTimestamp" in about else about.get("annotations", {}).get(ENDS)
        )
        if holds_room(pod) and (new := ending or "Running") != phase:
            change = {"metadata": {"uid": about["uid"]}, "status": {"phase": new}}
            self._try("PATCH", f"{url_of(pod)}/status", change)

    def _try(self, *request):
        try:
            self._plane.text(*request)
        except Refused as error:  # the pod may have moved on; after anything else, list again
            if not any(f'"code":{code}' in str(error) for code in (404, 409, 422)):
                raise
