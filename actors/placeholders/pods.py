"""On Kubernetes: creates the placeholder pods that the shim wants, and deletes all others."""

from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.protocol import messages as m
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes.objects import Pod
from raykorn.protocol.views import AuditSnapshot


class PlaceholderPods(StateMachine):
    commands: list[k.Command]

    def __init__(self, epoch: int) -> None:
        super().__init__(m.PLACEHOLDERS, epoch, (m.SHIM,))
        self._existing: dict[str, Pod] = {}  # those that the API server has, by namespace/name
        # The manifests of those that should exist; an empty one is kept, but not created again.
        # This is None until a snapshot from a leading shim, and nothing is an orphan until then.
        self._wanted: dict[str, bytes] | None = None

    def on_session(self, peer: str, now: float) -> None:
        self._wanted = None

    def on_message(self, message: m.Message, now: float) -> None:
        match message:
            case m.PlaceholderPodSnapshot():
                self.synced = True
                self._wanted = {} if message.leading else None
                self._want(message.pods)
                for name in list(self._existing):
                    self._reconcile(name)
            case m.WantPods():
                self._want(message.pods)
            case m.RemovePod():
                if self._wanted:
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
                    self._reconcile(pod.path)
            case k.Deleted(Pod() as pod) if self._existing.pop(pod.path, None):
                self._reconcile(pod.path)
            case k.CreateFailed():
                self.links[m.SHIM].send(m.PlaceholderLost(event.name, event.cause))

    def advance(self, now: float) -> None:
        """It has no timers, and does all its work as each input arrives."""

    def next_timer(self) -> float | None:
        return None

    def audit_snapshot(self) -> AuditSnapshot:
        return AuditSnapshot(placeholders=dict.fromkeys(self._wanted or (), ""))

    def _want(self, pods: list[m.PlaceholderPod]) -> None:
        if self._wanted is not None:
            for pod in pods:
                self._wanted[pod.name] = pod.manifest
                if pod.name not in self._existing:
                    self._reconcile(pod.name)

    def _reconcile(self, name: str) -> None:
        if self._wanted is None:
            return
        pod, manifest = self._existing.get(name), self._wanted.get(name)
        if pod and (manifest is None or pod.is_terminated):
            self.commands.append(k.Delete(name, pod.metadata.uid, is_orphan=True))
        elif manifest and not pod:
            self.commands.append(k.Create(name, manifest))
