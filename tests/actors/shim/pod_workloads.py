"""Work for the pod shim on a cluster of any size, for the tests and for benchmarks/pod_shim.py.

Each workload sets up a rig with `n` pods, and returns the function that is to be measured.
"""

import json

import msgspec

from raykorn.actors.shim.pods.storage.limits import MAX_COUNTED
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import contract
from raykorn.protocol.kubernetes import objects as o
from raykorn.protocol.kubernetes import storage as s
from raykorn.protocol.kubernetes.task_groups import MAX_PLACEHOLDERS

EVENTS = 100
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
HOST = "kubernetes.io/hostname"
DRIVER, LATE = "test.csi", "WaitForFirstConsumer"
LOCAL = s.StorageClass(o.Metadata("local", uid="local"), "kubernetes.io/no-provisioner", LATE)
CLOUD = s.StorageClass(o.Metadata("cloud", uid="cloud"), DRIVER, LATE)


def node(name, cpu=1):
    status = o.NodeStatus({"cpu": str(cpu), "pods": "1000000"})
    return o.Node(o.Metadata(name, uid=name, labels={HOST: name}), status=status)


def pod(name, app="app", cpu=2, labels=(), annotations=(), namespace="ns", **spec):
    """By default, it is too large for a default node."""
    metadata = {
        "name": name,
        "namespace": namespace,
        "uid": name,
        "labels": {contract.APP_ID: app, contract.QUEUE: "root.q", **dict(labels)},
        "annotations": dict(annotations),
        "creationTimestamp": "1970-01-01T00:16:40Z",
    }
    containers = [{"resources": {"requests": {"cpu": str(cpu)}}}]
    spec = {"schedulerName": "raykorn", "containers": containers, **spec}
    return msgspec.convert({"metadata": metadata, "spec": spec}, o.Pod)


def bound(pod, node):
    return msgspec.structs.replace(pod, spec=msgspec.structs.replace(pod.spec, node_name=node))


def avoiding(**labels):
    term = {"topologyKey": HOST, "labelSelector": {"matchLabels": labels}}
    return {"podAntiAffinity": {REQUIRED: [term]}}


def using(claim):
    return [{"persistentVolumeClaim": {"claimName": claim}}]


def claim(name, volume):
    about = o.Metadata(name, "ns", annotations={"pv.kubernetes.io/bind-completed": "yes"})
    return s.VolumeClaim(about, s.ClaimSpec(volume))


def unbound_claim(name, storage_class="local", size="1Gi", mode="ReadWriteOnce"):
    spec = s.ClaimSpec("", [mode], storage_class, o.ResourceRequirements({"storage": size}))
    return s.VolumeClaim(o.Metadata(name, "ns", name), spec)


def local_volume(name, node, size="1Gi"):
    on_node = o.NodeSelector([o.NodeTerm([o.Expression(HOST, "In", [node])])])
    modes, affinity = ["ReadWriteOnce"], s.VolumeAffinity(on_node)
    spec = s.VolumeSpec(affinity, modes, "local", {"storage": size}, csi=s.CsiSource(DRIVER))
    return s.Volume(o.Metadata(name, uid=name), spec, s.Phase("Available"))


def attach_limit(node, count):
    spec = s.CsiNodeSpec([s.NodeDriver(DRIVER, s.Allocatable(count))])
    return s.CsiNode(o.Metadata(node, uid=f"limit of {node}"), spec)


def gang_member(name, size, app="gang"):
    groups = [{"name": "g", "minMember": size, "minResource": {"cpu": "2"}}]
    about = {contract.TASK_GROUP: "g", contract.TASK_GROUPS: json.dumps(groups)}
    return pod(name, app, annotations=about)


def created_placeholders(rig):
    """As the API server would show them."""
    pods = []
    for create in rig.sent(k.Create):
        manifest = json.loads(create.manifest)
        manifest["spec"] = {name: value for name, value in manifest["spec"].items() if value}
        manifest["metadata"] |= {"namespace": "ns", "uid": create.name}
        pods.append(msgspec.convert(manifest, o.Pod))
    return pods


def waiting(n):
    return [pod(f"p{i}") for i in range(n)]


def one_by_one(rig, events):
    return lambda: [rig.send(event) for event in events]


# A hundred events, whose cost must not depend on the size of the cluster


def idle_nodes_leave(rig, n):
    nodes = [node(f"n{i}") for i in range(EVENTS)]
    rig.start_shim(*nodes, *waiting(n))
    return one_by_one(rig, map(k.Deleted, nodes))


def namespaces_come(rig, n):
    rig.start_shim(*(pod(f"p{i}", f"app{i // 5}") for i in range(n)))
    return one_by_one(rig, (k.Changed(o.Namespace(o.Metadata(f"ns{i}"))) for i in range(EVENTS)))


def priority_classes_come(rig, n):
    rig.start_shim(*waiting(n))
    return one_by_one(rig, (k.Changed(o.PriorityClass(o.Metadata(f"c{i}"))) for i in range(EVENTS)))


def claims_are_bound(rig, n):
    rig.start_shim(*(pod(f"p{i}", volumes=using(f"c{i}")) for i in range(n)))
    pairs = ((claim(f"c{i}", f"v{i}"), s.Volume(o.Metadata(f"v{i}"))) for i in range(EVENTS // 2))
    return one_by_one(rig, (k.Changed(one) for pair in pairs for one in pair))


def local_volumes_come(rig, n):
    """Each node has too little CPU for the pods, so they all go on waiting."""
    nodes, claims = (node(f"n{i}") for i in range(n)), (unbound_claim(f"c{i}") for i in range(n))
    rig.start_shim(
        LOCAL, *nodes, *claims, *(pod(f"p{i}", volumes=using(f"c{i}")) for i in range(n))
    )
    return one_by_one(rig, (k.Changed(local_volume(f"v{i}", f"n{i % n}")) for i in range(EVENTS)))


def pods_take_volumes_that_any_node_can_use(rig, n):
    def anywhere(volume):
        spec = msgspec.structs.replace(volume.spec, node_affinity=s.VolumeAffinity())
        return msgspec.structs.replace(volume, spec=spec)

    volumes = (anywhere(local_volume(f"v{i}", "")) for i in range(n + EVENTS + MAX_COUNTED))
    claims = (unbound_claim(f"c{i}") for i in range(EVENTS))
    rig.start_shim(LOCAL, node("n", 2 * EVENTS), *volumes, *claims)
    return one_by_one(rig, (k.Changed(pod(f"p{i}", volumes=using(f"c{i}"))) for i in range(EVENTS)))


def disruption_budgets_are_spent(rig, n):
    def budget(allowed):
        spec = o.BudgetSpec(o.LabelSelector())
        return o.DisruptionBudget(o.Metadata("b", "ns", "b"), spec, o.BudgetStatus(allowed))

    rig.start_shim(budget(EVENTS), *waiting(n))
    return one_by_one(rig, (k.Changed(budget(i)) for i in range(EVENTS)))


def pods_with_new_rules_come(rig, n):
    """One pod in five has a rule of its own."""

    def member(i):
        own = {"tier": "web", "set": f"s{i // 5}"}
        return pod(f"p{i}", labels=own, affinity=None if i % 5 else avoiding(**own))

    rig.start_shim(*map(member, range(n)))
    return one_by_one(rig, (k.Changed(member(n + 5 * i)) for i in range(EVENTS)))


def a_spread_deployment_grows(rig, n):
    selector = {"matchLabels": {"tier": "web"}}
    rule = {"maxSkew": 1, "topologyKey": HOST, "whenUnsatisfiable": "DoNotSchedule"}
    spec = {"topologySpreadConstraints": [rule | {"labelSelector": selector}]}
    pods = [pod(f"p{i}", labels={"tier": "web"}, **spec) for i in range(n + EVENTS // 2)]
    rig.start_shim(node("n", 4 * n), *(bound(one, "n") for one in pods[:n]))
    events = [k.Changed(state) for one in pods[n:] for state in (one, bound(one, "n"))]
    rig.send(events[0])
    return one_by_one(rig, events[1:])


def placeholders_are_bound(rig, n):
    size = min(n, MAX_PLACEHOLDERS)
    rig.start_shim(node("n"), gang_member("first", size))
    placeholders = created_placeholders(rig)
    rig.send(*map(k.Changed, placeholders))
    return one_by_one(rig, (k.Changed(bound(one, "n")) for one in placeholders[:EVENTS]))


def members_of_a_gang_come(rig, n):
    size = min(n, MAX_PLACEHOLDERS)
    rig.start_shim(gang_member("first", size))
    rig.send(*map(k.Changed, created_placeholders(rig)))
    rig.send(k.Changed(gang_member("second", size)), k.Deleted(gang_member("first", size)))
    return one_by_one(rig, (k.Changed(gang_member(f"p{i}", size)) for i in range(EVENTS)))


def placeholders_are_refused(rig, n):
    gangs = [gang_member(f"g{i}", 1, f"gang{i}") for i in range(EVENTS)]
    rig.start_shim(*gangs, *(pod(f"p{i}", f"app{i}") for i in range(n)))

    def refuse():
        for create in rig.sent(k.Create):
            rig.manager.on_event(k.CreateFailed(create.name, "refused"), rig.now)
            rig.settle()

    return refuse


def small_jobs_are_cancelled(rig, n):
    rig.start_shim(*(pod(f"p{i}", f"app{i // 5}") for i in range(max(n, 5 * EVENTS))))

    def cancel():
        for job in range(1, EVENTS + 1):
            with rig.meter():
                rig.shim.cancel(job, None, "ines")
            rig.settle()

    return cancel


PER_EVENT = [
    idle_nodes_leave,
    namespaces_come,
    priority_classes_come,
    claims_are_bound,
    local_volumes_come,
    pods_take_volumes_that_any_node_can_use,
    disruption_budgets_are_spent,
    pods_with_new_rules_come,
    a_spread_deployment_grows,
    placeholders_are_bound,
    members_of_a_gang_come,
    placeholders_are_refused,
    small_jobs_are_cancelled,
]


# Work on every pod, whose longest turn must not depend on the size of the cluster


def first_start(rig, n):
    pods = waiting(n)
    return lambda: rig.start_shim(node("n"), *pods)


def restart_with_unlike_applications(rig, n):
    pods = [pod(f"p{i}", f"app{i // 5}", cpu=2 + i // 5) for i in range(n)]
    rig.start_shim(*pods)
    return lambda: rig.start_shim(*pods)


def restart_after_all_have_gone(rig, n):
    rig.start_shim(*waiting(n))
    return rig.start_shim


def snapshot_for_a_new_core(rig, n):
    rig.start_shim(*waiting(n))
    rig.restart_core()
    return rig.settle


def relist_finds_all_replaced(rig, n):
    old = waiting(n)
    rig.start_shim(*old)
    events = [*map(k.Deleted, old), *(k.Changed(pod(f"q{i}")) for i in range(n))]
    return lambda: rig.send(*events)


def their_namespace_is_labelled(rig, n):
    rig.start_shim(*waiting(n))
    return lambda: rig.send(k.Changed(o.Namespace(o.Metadata("ns", labels={"team": "a"}))))


def a_rule_selects_them_all(rig, n):
    rig.start_shim(*waiting(n))
    return lambda: rig.send(k.Changed(pod("alone", affinity=avoiding())))


def their_storage_class_comes(rig, n):
    claims = [unbound_claim(f"c{i}") for i in range(n)]
    volumes = [local_volume(f"v{i}", f"n{i}") for i in range(n)]
    pods = (pod(f"p{i}", volumes=using(f"c{i}")) for i in range(n))
    rig.start_shim(*(node(f"n{i}") for i in range(n)), *claims, *volumes, *pods)
    return lambda: rig.send(k.Changed(LOCAL))


def their_waits_are_explained(rig, n):
    rig.start_shim(node("n"), *waiting(n))
    return lambda: rig.wait(2)


def their_application_is_rejected(rig, n):
    pods = [pod(f"p{i}", labels={contract.QUEUE: "root.missing"}) for i in range(n)]
    return lambda: rig.start_shim(*pods)


def their_job_is_cancelled(rig, n):
    rig.start_shim(*waiting(n))
    return lambda: (rig.shim.cancel(1, None, "ines"), rig.settle())


def large_gangs_come_and_go(rig, n):
    size = min(n, MAX_PLACEHOLDERS)
    firsts = [gang_member(f"g{i}", size, f"gang{i}") for i in range(n // size)]
    rig.start_shim()

    def come_and_go():
        rig.send(*map(k.Changed, firsts))
        rig.restart_manager()
        rig.settle()
        rig.send(*map(k.Deleted, firsts))

    return come_and_go


BURSTS = [
    first_start,
    restart_with_unlike_applications,
    restart_after_all_have_gone,
    snapshot_for_a_new_core,
    relist_finds_all_replaced,
    their_namespace_is_labelled,
    a_rule_selects_them_all,
    their_storage_class_comes,
    their_waits_are_explained,
    their_application_is_rejected,
    their_job_is_cancelled,
    large_gangs_come_and_go,
]
