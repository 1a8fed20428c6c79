"""What the webhook changes or refuses in a pod, or in the pod template of its controller.

A pod's user is whoever created it. But a controller creates its pods under an account of its own,
so the creator is written into the controller's template, and the controller is trusted to copy it.
"""

from typing import Any, NamedTuple

import msgspec

from raykorn.cluster.backends.kubernetes.admission.settings import ACCESS, AdmissionSettings
from raykorn.protocol.errors import Forbidden, quote
from raykorn.protocol.kubernetes import app_record, contract
from raykorn.protocol.kubernetes.objects import (
    Labels,
    Metadata,
    Namespace,
    Part,
    Pod,
    PodSpec,
    PriorityClass,
)

MIRROR = "kubernetes.io/config.mirror"  # on a copy of a pod that a kubelet runs by itself
LEGACY_LABELS = {contract.APP_ID: "applicationId", contract.QUEUE: "queue"}

Patch = list[dict[str, Any]]  # in JSON Patch


class UserInfo(Part):
    username: str = ""
    groups: list[str] = []


class Spec(Part):
    """Of a pod, a controller, or a template in it."""

    priority_class_name: str = ""
    template: "Subject | None" = None
    job_template: "Subject | None" = None


class Subject(Part):
    """What we read of a pod, a controller, or a template in it."""

    metadata: Metadata | None = None
    spec: Spec = msgspec.field(default_factory=Spec)

    @property
    def labels(self) -> Labels:
        return self.metadata.labels if self.metadata else {}

    @property
    def annotations(self) -> Labels:
        return self.metadata.annotations if self.metadata else {}

    def pod_template(self) -> tuple[str, "Subject"]:
        """Its path and itself. A pod is its own template."""
        inner = self.spec.job_template or self.spec.template
        if inner is None:
            return "", self
        path, template = inner.pod_template()
        return f"/spec/{'jobTemplate' if self.spec.job_template else 'template'}{path}", template


class Request(NamedTuple):
    kind: str
    new: Subject
    old: Subject | None  # None if it is being created
    caller: UserInfo
    namespace: Namespace
    priority_class: PriorityClass | None = None


class Rules(NamedTuple):
    settings: AdmissionSettings
    scheduler_name: str
    own_user: str  # the scheduler's, as the API server knows it

    def admit(self, request: Request) -> Patch:
        """Raises Forbidden."""
        path, template = request.new.pod_template()
        old = request.old.pod_template()[1].annotations if request.old else None
        labels, annotations = dict(template.labels), dict(template.annotations)
        patch: Patch = []
        is_by_controller = self.settings.controllers.match(request.caller.username)
        if request.kind == "ReplicaSet" and is_by_controller:
            return patch  # its Deployment would not recognize it, and make another, without end
        if request.kind == "Pod" and old is not None:
            self._keep_what_is_fixed(annotations, old)
        elif not self._is_own_placeholder(request):
            is_processed = self.settings.processes(request.namespace)
            self._name_the_user(annotations, old, request.caller, is_processed)
            # These keep their scheduler. They still get a user, or a label would hide anyone's.
            is_exempt = labels.get("app") == "yunikorn" or MIRROR in annotations
            if is_processed and request.kind == "Pod" and not is_exempt:
                patch.append(_set("/spec/schedulerName", self.scheduler_name))
                if self.settings.labels(request.namespace):
                    self._describe_pod(request, labels, annotations)

        changed = {
            name: new
            for name, new in (("labels", labels), ("annotations", annotations))
            if new != getattr(template, name)
        }
        if changed and template.metadata is None:
            return [*patch, _set(f"{path}/metadata", changed)]
        return patch + [_set(f"{path}/metadata/{name}", new) for name, new in changed.items()]

    def _is_own_placeholder(self, request: Request) -> bool:
        """It has the user of the pod that it holds a place for, and all else that it needs."""
        is_own = request.kind == "Pod" and request.caller.username == self.own_user
        return is_own and contract.is_true(request.new.annotations.get(contract.PLACEHOLDER))

    def _name_the_user(
        self, annotations: Labels, old: Labels | None, caller: UserInfo, is_processed: bool
    ) -> None:
        """A forged user is refused in any namespace, as a pod can name this scheduler itself."""
        given, before = annotations.get(contract.USER), (old or {}).get(contract.USER)
        real = msgspec.json.encode({"user": caller.username, "groups": caller.groups}).decode()
        if self.settings.bypass_auth or (old is not None and given == before):
            return
        if given is None:
            if before is not None:  # `kubectl replace` sends the manifest as it was first written
                annotations[contract.USER] = before
            elif is_processed:
                annotations[contract.USER] = real
            return
        named = contract.read_user(given)
        if self.settings.may_name_others(caller.username, caller.groups):
            if named is None:
                example = '{"user": "ann", "groups": ["vision"]}'
                raise Forbidden(f"{contract.USER} must be like {example}, not {quote(given)}")
        elif named and named[0] == caller.username:  # it is a copy of the caller's earlier object
            annotations[contract.USER] = real
        else:
            raise Forbidden(
                f"user {caller.username} is not allowed to set user annotation {contract.USER};"
                f" remove it, or have the user or a group listed in {ACCESS}externalUsers or"
                " externalGroups"
            )

    def _keep_what_is_fixed(self, annotations: Labels, old: Labels) -> None:
        """Recovery reads both annotations, so a change to either could move the pod's charge."""
        if annotations.get(contract.USER) != old.get(contract.USER):
            raise Forbidden(f"a pod's {contract.USER} annotation cannot be changed")
        if app_record.ANNOTATION in old:
            annotations[app_record.ANNOTATION] = old[app_record.ANNOTATION]
        else:
            annotations.pop(app_record.ANNOTATION, None)

    def _describe_pod(self, request: Request, labels: Labels, annotations: Labels) -> None:
        pod = Pod(Metadata(labels=labels, annotations=annotations), PodSpec())
        if not contract.app_ids(pod):
            namespace = request.namespace.path
            unique = namespace[:26] + contract.UNIQUE_SUFFIX
            shared = contract.namespace_app_id(namespace).rstrip("-")  # a label cannot end so
            labels[contract.APP_ID] = unique if self.settings.unique_ids else shared
        for label, legacy in LEGACY_LABELS.items():
            if labels.get(label):
                # One that is there may be in its controller's selector, so it stays as it is.
                labels.setdefault(legacy, labels[label])
        is_preemptible = contract.is_preemptible(pod, request.priority_class)
        annotations[contract.ALLOW_PREEMPTION] = str(is_preemptible).lower()


def _set(path: str, value: object) -> dict[str, Any]:
    return {"op": "add", "path": path, "value": value}  # it also replaces
