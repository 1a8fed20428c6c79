"""5,000 pending pods on 500 nodes of a real API server, beside kube-scheduler at QPS 5000.

The clock runs from the first bind until the last, and on until every pod has its Event too.
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

from figures import report
from scratch import scratch_cluster

sys.path.append(str(Path(__file__).parents[1]))
from tests.cluster.backends.kubernetes.control_plane import ControlPlane
from tests.cluster.backends.kubernetes.manifests import node, pod

NODES, PODS, ROUNDS = 500, 5000, 9


def added(plane: ControlPlane, path: str, selector: str) -> tuple[float, float]:
    """When the first and the last matching object appeared. A dropped watch is resumed."""
    query, times = f"{path}?fieldSelector={selector}", []
    version = plane.call("GET", query)["metadata"]["resourceVersion"]
    while len(times) < PODS:
        with closing(plane.connect()) as connection:
            headers = {"Authorization": f"Bearer {plane.token}"}
            connection.request(
                "GET", f"{query}&watch=true&resourceVersion={version}", None, headers
            )
            lines = (
                line for line in connection.getresponse() if line.startswith(b'{"type":"ADDED"')
            )
            for line in islice(lines, PODS - len(times)):
                times.append(time.time())
                version = line.partition(b'"resourceVersion":"')[2].partition(b'"')[0].decode()
    return times[0], times[-1]


def rates(scheduler: str) -> tuple[float, float]:
    with ExitStack() as stack:
        plane = stack.enter_context(
            ControlPlane(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        )
        plane.start()
        pool = stack.enter_context(ThreadPoolExecutor(4))
        list(pool.map(plane.create, (node(f"n{n}", 32) for n in range(NODES))))
        list(pool.map(plane.create, (pod(f"p{n}", schedulerName=scheduler) for n in range(PODS))))
        binds = pool.submit(added, plane, "/api/v1/pods", "spec.nodeName!=")
        events = pool.submit(added, plane, "/api/v1/events", "reason=Scheduled")
        if scheduler == "yunikorn":
            kubeconfig = plane.kubeconfig("raykorn", {"token": plane.service_account_token()})
            config = f"backend: kubernetes\nkubernetes: {{kubeconfig: {kubeconfig}}}"
            stack.enter_context(scratch_cluster(config)).up()
        else:
            plane.start_kube_scheduler()
        (first, last_bind), (_, last_event) = binds.result(300), events.result(300)
        return PODS / (last_bind - first), PODS / (max(last_bind, last_event) - first)


if __name__ == "__main__":
    sides = {"Raykorn": "yunikorn", "kube-scheduler": "default-scheduler"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", nargs="?", type=int, default=ROUNDS)
    count = parser.parse_args().rounds
    rounds = [{name: rates(scheduler) for name, scheduler in sides.items()} for _ in range(count)]
    for column, title in enumerate(("bound", "bound, and each with its Event")):
        print(f"{PODS:,} pods {title}")
        report("pods/s", {name: [one[name][column] for one in rounds] for name in sides})
