"""On random cases, we and the real kube-scheduler agree about whether a pod can be placed.

Each case has a namespace and three nodes of its own. Mostly one node has capacity for the probe,
so the verdict is about that node. Each scheduler gets its own copy, as a bind changes the volumes.
"""

import os
import random

import pytest

from tests.cluster.backends.kubernetes.control_plane import CLUSTER_WIDE, PODS, url_of
from tests.cluster.backends.kubernetes.manifests import (
    YUNIKORN,
    claim,
    mounts,
    node,
    pod,
    scheduled,
    storage,
    storage_class,
    volume,
)
from tests.cluster.backends.kubernetes.provisioner import SELECTED_NODE
from tests.support import eventually

pytestmark = pytest.mark.ray

CASES = 40
SEED = int(os.environ.get("RAYKORN_TEST_SEED", 0))
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
LEFT_ALONE = {f"{YUNIKORN}namespace.enableYuniKorn": "false"}  # by the admission webhook
CLAIMS = "/api/v1/persistentvolumeclaims"
SCHEDULERS = {"theirs": "default-scheduler", "ours": "yunikorn"}
COLOURS = ("red", "blue")
EFFECTS = ("NoSchedule", "NoExecute", "PreferNoSchedule")


class Case:
    def __init__(self, title, scheduler):
        name = self.name = f"{title}-{scheduler}"
        self.rng = random.Random(f"{title} {SEED}")
        self.pick, self.chance = self.rng.choice, lambda p=0.5: self.rng.random() < p
        large = {0, 1, 2} if self.chance(0.2) else {self.rng.randrange(3)}
        self.nodes = [node(f"{name}-{n}", 2 if n in large else "500m") for n in range(3)]
        for one in self.nodes:
            metadata = one["metadata"]
            metadata["labels"] = {"case": name, "host": metadata["name"], "size": self.pick("123")}
            if self.chance(0.85):
                metadata["labels"]["zone"] = self.zone()
        self.namespaces = (name, f"{name}-next")
        self.others = []
        self.labels = {"colour": self.pick(COLOURS)}
        self.spec = {"nodeSelector": {"case": name}}

    def zone(self):
        return f"{self.name}-{self.pick('ab')}"

    def node_name(self):
        return self.pick(self.nodes)["metadata"]["name"]

    def add(self, manifest):
        if manifest["kind"] not in CLUSTER_WIDE:
            manifest["metadata"]["namespace"] = self.name
        self.others.append(manifest)

    def some(self, make, least=1, most=2):
        return [make() for _ in range(self.rng.randint(least, most))]

    def existing_pod(self, **spec):
        spec |= {"nodeName": self.node_name(), "schedulerName": "nobody"}
        one = pod(f"resident-{len(self.others)}", "1m", {"colour": self.pick(COLOURS)}, **spec)
        one["metadata"]["namespace"] = self.namespaces[self.chance(0.2)]
        self.others.append(one)
        return one

    def expression(self, key, values, operators=("In", "In", "NotIn", "Exists", "DoesNotExist")):
        operator = self.pick(operators)
        return {"key": key, "operator": operator, "values": [] if "Exist" in operator else values}

    def node_terms(self):
        def term():
            if self.chance(0.15):
                names = [self.node_name()]
                return {"matchFields": [self.expression("metadata.name", names, ("In", "NotIn"))]}
            by_size = self.expression("size", [self.pick("123")], ("Gt", "Lt", "In", "NotIn"))
            both = [by_size, self.expression("zone", [self.zone()])]
            return {"matchExpressions": self.rng.sample(both, self.pick((0, 1, 1, 1, 2)))}

        return {"nodeSelectorTerms": self.some(term)}

    def selector(self):
        colour = self.pick(COLOURS)
        by_label = {"matchLabels": {"colour": colour}}
        by_expression = {"matchExpressions": [self.expression("colour", [colour])]}
        return self.pick((by_label, by_label, by_label, by_expression, by_expression, {}, None))

    def pod_terms(self, kind):
        def term():
            ours = {"namespaceSelector": {"matchLabels": {"case": self.name}}}
            where = self.pick(({}, {}, ours, {"namespaces": [self.pick(self.namespaces)]}))
            key = self.pick(("host", "zone"))
            return {"topologyKey": key, "labelSelector": self.selector(), **where}

        return {kind: {REQUIRED: self.some(term, most=self.pick((1, 2)))}}

    def ports(self):
        address = self.pick(("", "", "0.0.0.0", "10.0.0.1", "10.0.0.2"))
        port = {"hostPort": self.pick((80, 80, 81)), "protocol": self.pick(("TCP", "TCP", "UDP"))}
        return [port | {"containerPort": 80, "hostIP": address}]

    def probe(self, scheduler):
        one = pod("probe", "1", self.labels, **self.spec | {"schedulerName": scheduler})
        one["metadata"]["namespace"] = self.name
        return one


def cordons(case):
    for one in case.nodes:
        one["spec"]["unschedulable"] = case.chance(0.7)
    toleration = {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}
    toleration["effect"] = case.pick(EFFECTS)
    case.spec["tolerations"] = [toleration] if case.chance() else []


def taints(case):
    def toleration():
        how = case.pick(({"value": case.pick(COLOURS)}, {"operator": "Exists"}))
        key = "" if "operator" in how and case.chance(0.2) else case.pick("ab")
        return {"key": key, "effect": case.pick(("", *EFFECTS)), **how}

    for one in case.nodes:
        one["spec"]["taints"] = [
            {"key": key, "value": case.pick(COLOURS), "effect": case.pick(EFFECTS)}
            for key in "ab"
            if case.chance(0.6)
        ]
    case.spec["tolerations"] = case.some(toleration, 0, 3)


def node_affinity(case):
    case.spec["affinity"] = {"nodeAffinity": {REQUIRED: case.node_terms()}}
    if case.chance(0.3):
        case.spec["nodeSelector"]["zone"] = case.zone()


def host_ports(case):
    for one in case.some(case.existing_pod, 3, 7):
        one["spec"]["containers"][0]["ports"] = case.ports()
    extra = {"name": "extra", "image": "none", "ports": case.ports()}
    if case.chance(0.7):
        case.spec["containers"] = [*pod("")["spec"]["containers"], extra]
    else:
        case.spec["initContainers"] = [extra | {"restartPolicy": case.pick(("Always", None))}]


def pod_affinity(case):
    case.some(case.existing_pod, 0, 5)
    case.spec["affinity"] = case.pod_terms("podAffinity")


def pod_anti_affinity(case):
    for one in case.some(case.existing_pod, 1, 4):
        if case.chance(0.4):
            one["spec"]["affinity"] = case.pod_terms("podAntiAffinity")
    if case.chance(0.7):
        case.spec["affinity"] = case.pod_terms("podAntiAffinity")


def topology_spread(case):
    case.some(case.existing_pod, 3, 7)
    taints = [{"key": "a", "effect": "NoSchedule"}] if case.chance(0.2) else []
    case.pick(case.nodes)["spec"]["taints"] = taints
    case.spec["topologySpreadConstraints"] = [
        {
            "topologyKey": key,
            "maxSkew": case.pick((1, 1, 2)),
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": (selector := case.selector()),
            "minDomains": case.pick((None, None, 2, 3)),
            "nodeAffinityPolicy": case.pick((None, None, "Ignore")),
            "nodeTaintsPolicy": case.pick((None, "Honor")),
            "matchLabelKeys": ["colour"] if selector == {} and case.chance() else [],
        }
        for key in case.rng.sample(("host", "zone"), case.pick((1, 1, 2)))
    ]


def volumes(case):
    modes = [case.pick(("ReadWriteOnce", "ReadWriteOncePod"))]
    size, zone = {"storage": "1Gi"}, "topology.kubernetes.io/zone"
    for one in case.nodes:
        one["metadata"]["labels"] |= {zone: case.pick("ab")} if case.chance(0.7) else {}
    disk = {
        "metadata": {"name": case.name, "labels": case.pick(({}, {zone: "a"}, {zone: "a__b"}))},
        "spec": {"accessModes": modes, "capacity": size, "hostPath": {"path": "/data"}},
    }
    # Kubernetes matches a volume's terms against labels alone.
    terms = [t for t in case.node_terms()["nodeSelectorTerms"] if t.get("matchExpressions")]
    disk["spec"]["nodeAffinity"] = {"required": {"nodeSelectorTerms": terms}} if terms else None
    bound = {"pv.kubernetes.io/bind-completed": "yes"}
    data = {
        "metadata": {"name": "data", "namespace": case.name, "annotations": bound},
        "spec": {"accessModes": modes, "resources": {"requests": size}, "volumeName": case.name},
    }
    case.others.append({"apiVersion": "v1", "kind": "PersistentVolume", **disk})
    case.others.append({"apiVersion": "v1", "kind": "PersistentVolumeClaim", **data})
    case.spec["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    if case.chance(0.3):
        case.existing_pod(volumes=case.spec["volumes"])["metadata"]["namespace"] = case.name


def add_claims(case, count, **fields):
    names = [f"data-{number}" for number in range(count)]
    for name in names:
        case.add(claim(name, case.name, f"{case.pick('123')}Gi", **fields))
    case.spec["volumes"] = mounts(*names)


def free_volumes(case):
    case.add(storage_class(case.name))
    for number in range(case.rng.randint(1, 7)):
        on = case.pick((None, ("zone", case.zone()), ("host", case.node_name())))
        odd = case.pick(({"volumeMode": "Block"}, {"accessModes": ["ReadOnlyMany"]}, *[{}] * 6))
        one = volume(f"{case.name}-{number}", case.name, f"{case.pick('1234')}Gi", on, **odd)
        one["metadata"]["labels"] = {"colour": case.pick(COLOURS)}
        case.add(one)
    add_claims(case, case.pick((1, 1, 2)), selector=case.selector() if case.chance(0.3) else None)


def provisioners(case):
    case.add(storage_class(case.name, case.name, case.pick(((), (), [case.zone()]))))
    case.add(storage("CSIDriver", case.name, spec={"storageCapacity": case.chance(0.7)}))
    for number in range(case.rng.randint(0, 3)):
        labels = case.pick(({"zone": case.zone()}, {"host": case.node_name()}, {}))
        fields = {"storageClassName": case.name, "capacity": f"{case.pick('1234')}Gi"}
        fields["nodeTopology"] = {"matchLabels": labels} if case.chance(0.9) else None
        fields["maximumVolumeSize"] = case.pick((None, None, "1Gi"))
        case.add(storage("CSIStorageCapacity", f"c{number}", **fields))
    if case.chance(0.3):
        case.add(volume(case.name, case.name, "3Gi", ("host", case.node_name())))
    add_claims(case, case.pick((1, 1, 2)))


def attach_limits(case):
    case.add(storage_class(case.name, case.name))
    for one in case.nodes:
        name, count = one["metadata"]["name"], case.pick((1, 1, 2, 2, 3, None))
        driver = {"name": case.name, "nodeID": name, "allocatable": count and {"count": count}}
        case.add(storage("CSINode", name, spec={"drivers": [driver]}))
    for name in (used := ["old-0", "old-1", "old-2"]):
        case.add(volume(f"{case.name}-{name}", "", driver=case.name))
        case.add(claim(name, "", volumeName=f"{case.name}-{name}"))
    for _ in range(case.rng.randint(2, 5)):
        case.existing_pod(volumes=mounts(case.pick(used)))["metadata"]["namespace"] = case.name
    add_claims(case, case.pick((0, 1, 1, 2)))
    case.spec["volumes"] += mounts(case.pick(used)) if case.chance() else []


@pytest.fixture(scope="module")
def kube_scheduler(plane):
    plane.start_controllers()
    plane.start_kube_scheduler()
    yield
    plane.kill("kube-scheduler")
    plane.delete_pods_and_nodes("gracePeriodSeconds=0")  # no kubelet runs here


def verdicts(plane, cases, scheduler):
    """Whether each probe was bound, or a provisioner was asked for its volume."""
    for case in cases:
        plane.create(case.probe(scheduler))

    def all_decided():
        probes = plane.items(f"{PODS}?fieldSelector=metadata.name=probe")
        said = {one["metadata"]["namespace"]: scheduled(one).get("status") for one in probes}
        for about in (one["metadata"] for one in plane.items(CLAIMS)):
            if SELECTED_NODE in about.get("annotations", ()):
                said[about["namespace"]] = "True"
        found = [said[case.name] for case in cases]
        return all(found) and [one == "True" for one in found]

    return eventually(all_decided)


def wait_for_the_volume_controller(plane, cases):
    names = {case.name for case in cases}

    def has_caught_up():
        volumes = plane.items("/api/v1/persistentvolumes")
        claims = (one for one in plane.items(CLAIMS) if one["metadata"]["namespace"] in names)
        claims = [one for one in claims if "volumeName" in one["spec"]]
        return all(one["status"]["phase"] != "Pending" for one in (*volumes, *claims))

    eventually(has_caught_up)


def let_both_catch_up(plane, name):
    """Each binds a pod to a node and a volume that were made after everything else."""
    plane.create(node(name, labels={"last": name}))
    metadata = {"name": name, "annotations": LEFT_ALONE}
    # Not in `default`, whose queue would outlast the test and take pods that others expect refused.
    plane.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    plane.create(storage_class(name))
    for side, scheduler in SCHEDULERS.items():
        plane.create(volume(f"{name}-{side}", name))
        plane.create(claim(side, name), name)
        last = pod(side, schedulerName=scheduler, nodeSelector={"last": name}, volumes=mounts(side))
        url = url_of(plane.create(last, name))
        eventually(lambda url=url: "nodeName" in plane.call("GET", url)["spec"])


# `make test` compares one filter, and `make test-long` the rest.
SAMPLE = [free_volumes]
OTHERS = [cordons, taints, node_affinity, host_ports, volumes, pod_affinity, topology_spread]
OTHERS += [pod_anti_affinity, provisioners, attach_limits]


@pytest.mark.parametrize(
    "draw", [*SAMPLE, *(pytest.param(draw, marks=pytest.mark.long) for draw in OTHERS)]
)
@pytest.mark.usefixtures("scheduler", "kube_scheduler")
def test_we_and_kube_scheduler_agree(plane, draw):
    kind = draw.__name__.replace("_", "-")
    copies = {side: [Case(f"{kind}-{n}", side) for n in range(CASES)] for side in SCHEDULERS}
    for case in (cases := [*copies["theirs"], *copies["ours"]]):
        draw(case)
        for namespace in case.namespaces:
            metadata = {"name": namespace, "labels": {"case": case.name}, "annotations": LEFT_ALONE}
            plane.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        for manifest in (*case.nodes, *case.others):
            plane.create(manifest)
    wait_for_the_volume_controller(plane, cases)
    let_both_catch_up(plane, kind)

    theirs, ours = (verdicts(plane, copies[side], name) for side, name in SCHEDULERS.items())
    assert ours == theirs
    assert 4 <= sum(theirs) <= CASES - 4, "the cases should fall both ways"
