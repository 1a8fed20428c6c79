"""Plays the API server and its volume controller for a `PodRig`, one request at a time."""

from collections import Counter

from msgspec.structs import replace

from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import objects as o
from raykorn.protocol.kubernetes import storage as s
from tests.actors.shim.pod_rig import NAMESPACE
from tests.actors.shim.pod_workloads import HOST, bound, local_volume


class FakeApiServer:
    def __init__(self, rig, *objects):
        self.rig = rig
        self.objects = {}  # by uid
        self.unseen = []  # events that the shim's watches have not shown yet
        self.version = 0
        self.provisions = True  # whether a claim with a selected node gets its volume
        self.settings = None  # what the ConfigMaps hold
        self.create(*objects)
        self.restart_shim()

    def all(self, kind):
        return [one for one in self.objects.values() if isinstance(one, kind)]

    @property
    def placed(self):
        live = (one for one in self.all(o.Pod) if one.spec.node_name and not one.is_terminated)
        return {one.metadata.name: one.spec.node_name for one in live}

    def pods_on_each_node(self):
        return Counter(self.placed.values())

    def create(self, *objects):
        for one in objects:
            self._store(one)

    def add(self, *objects):
        self.create(*objects)
        self.settle()

    def delete(self, *uids):
        self.unseen += [k.Deleted(self.objects.pop(uid)) for uid in uids]
        self.settle()

    def configure(self, settings):
        self.settings = settings
        self.unseen.append(settings)
        self.settle()

    def restart_shim(self):
        self.rig.replace_shim()
        self.unseen = [k.Listing([NAMESPACE, *self.objects.values()], self.settings)]

    def wait(self, seconds):
        for _ in range(seconds):
            self.rig.now += 1
            self.settle()

    def settle(self):
        while self.show_events() | self.serve() | self.run_volume_controller():
            pass

    def show_events(self):
        events, self.unseen = self.unseen, []
        return self.rig.turn(*events) or bool(events)

    def serve(self, count=None):
        """Carry out the oldest writes. Other commands stay in the rig, for the test to read."""
        kinds = (k.Bind, k.ReserveVolume, k.SelectNode, k.Delete, k.SetUnscheduled)
        writes = self.rig.sent(kinds)[:count]
        for write in writes:
            self.rig.commands.remove(write)
            self._carry_out(write)
        return bool(writes)

    def run_volume_controller(self):
        before = self.version
        volumes = {one.spec.claim_ref.uid: one for one in self.all(s.Volume) if one.spec.claim_ref}
        for claim in (one for one in self.all(s.VolumeClaim) if not one.is_bound):
            if volume := volumes.get(claim.metadata.uid):
                done = annotated(claim, {s.BIND_COMPLETED: "yes"})
                self._store(replace(done, spec=replace(claim.spec, volume_name=volume.path)))
            elif claim.selected_node and self.provisions:
                name = f"made for {claim.metadata.name}"
                self._reserve(local_volume(name, claim.selected_node), claim)
        return self.version != before

    def node_of_volume(self, claim_name):
        volume = self.objects[self.objects[claim_name].spec.volume_name]
        (term,) = volume.spec.node_affinity.required.node_selector_terms
        assert term.match_expressions[0].key == HOST
        return term.match_expressions[0].values[0]

    def _carry_out(self, write):
        match write:
            case k.Bind() if pod := self.objects.get(write.pod.metadata.uid):
                if not pod.spec.node_name:
                    self._store(annotated(bound(pod, write.node), write.annotations))
            case k.ReserveVolume() if self._is_unchanged(write.volume):
                self._reserve(write.volume, write.claim)
            case k.SelectNode() if self._is_unchanged(write.claim):
                self._store(annotated(write.claim, {s.SELECTED_NODE: write.node}))
            case k.SetUnscheduled() if self._is_unchanged(write.pod):
                condition = o.Condition("PodScheduled", "False", write.reason, write.message)
                status = o.PodStatus("Failed" if write.fails else "", conditions=[condition])
                self._store(annotated(replace(write.pod, status=status), write.annotations))
            case k.Delete() if write.uid in self.objects:
                self.unseen.append(k.Deleted(self.objects.pop(write.uid)))

    def _reserve(self, volume, claim):
        reference = s.ClaimRef("ns", claim.metadata.name, claim.metadata.uid)
        self._store(replace(volume, spec=replace(volume.spec, claim_ref=reference)))

    def _is_unchanged(self, seen):
        now = self.objects.get(seen.metadata.uid)
        return now is not None and now.metadata.resource_version == seen.metadata.resource_version

    def _store(self, found):
        self.version += 1
        found = replace(found, metadata=replace(found.metadata, resource_version=str(self.version)))
        self.objects[found.metadata.uid] = found
        self.unseen.append(k.Changed(found))


def annotated(found, annotations):
    about = replace(found.metadata, annotations=found.metadata.annotations | dict(annotations))
    return replace(found, metadata=about)
