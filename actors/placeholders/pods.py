"""On Kubernetes: creates the placeholder pods that the shim wants, and deletes all others."""

from collections import deque

from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.protocol import messages as m
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes.objects import Pod
from raykorn.protocol.views import AuditSnapshot

PODS_PER_TURN = 500


class PlaceholderPods(StateMachine):
    commands: list[k.Command]

    def __init__(self, epoch: int) -> None:
        super().__init__(m.PLACEHOLDERS, epoch, (m.SHIM,))
        self._existing: dict[str, Pod] = {}  # those that the API server has, by namespace/name
        # The manifests of those that should exist; an empty one is kept, but not created again.
        self._wanted: dict[str, bytes] = {}
        # A leading shim has ended its snapshot. Until then, nothing is created or is an orphan.
        self._knows_all = False
        self._dirty: deque[str] = deque()  # the names of the pods to reconcile
        self._now = 0.0  # the time of the last turn

    def on_session(self, peer: str, now: float) -> None:
        self._wanted, self._knows_all = {}, False

    def on_message(self, message: m.Message, now: float) -> None:
        match message:
            case m.PlaceholderPodSnapshot():
                self.synced, self._knows_all = True, message.leading
                self._dirty = deque(self._existing | self._wanted)
            case m.WantPods():
                self._want(message.pods)
            case m.RemovePod():
                self._wanted.pop(message.name, None)
                pod = self._existing.get(message.name)
                self.commands.append(k.Delete(message.name, pod.metadata.uid if pod else ""))

    def on_event(self, event: k.Event, now: float) -> None:
        match event:
            case k.Listing():
                self._existing = {pod.path: pod for pod in event.objects if isinstance(pod, Pod)}
            case k.Changed(Pod() as pod):
                is_new = pod.path not in self._existing
                self._existing[pod.path] = pod
                if is_new or pod.is_terminated:
                    self._dirty.append(pod.path)
            case k.Deleted(Pod() as pod) if self._existing.pop(pod.path, None):
                self._dirty.append(pod.path)
            case k.CreateFailed():
                self.links[m.SHIM].send(m.PlaceholderLost(event.name, event.cause))

    def advance(self, now: float) -> None:
        self._now = now
        for _ in range(min(len(self._dirty), PODS_PER_TURN)):
            self._reconcile(self._dirty.popleft())

    def next_timer(self) -> float | None:
        return self._now if self._dirty else None

    def audit_snapshot(self) -> AuditSnapshot:
        return AuditSnapshot(placeholders=dict.fromkeys(self._wanted, ""))

    def _want(self, pods: list[m.PlaceholderPod]) -> None:
        self._wanted.update({pod.name: pod.manifest for pod in pods})
        self._dirty += [pod.name for pod in pods if pod.name not in self._existing]

    def _reconcile(self, name: str) -> None:
        if not self._knows_all:
            return
        pod, manifest = self._existing.get(name), self._wanted.get(name)
        if pod and (manifest is None or pod.is_terminated):
            self.commands.append(k.Delete(name, pod.metadata.uid, is_orphan=True))
        elif manifest and not pod:
            self.commands.append(k.Create(name, manifest))
