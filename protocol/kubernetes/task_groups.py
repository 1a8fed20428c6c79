"""Reads a gang's task groups from a pod's annotations, and builds its placeholder pods."""

import hashlib
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.kubernetes import contract
from raykorn.protocol.kubernetes.objects import Pod
from raykorn.protocol.kubernetes.size import PODS, amounts
from raykorn.protocol.messages import TaskGroups
from raykorn.protocol.resources import CPU, LARGEST, Resources, times, total

PLACEHOLDER_LABEL = "raykorn/placeholder"  # lets the placeholder manager watch only these pods
MAX_PLACEHOLDERS = 10_000
IMAGE = "registry.k8s.io/pause:3.7"


class TaskGroup(msgspec.Struct):
    """One entry of the task-groups annotation. Its keys match in any case, so they are lowered."""

    name: Annotated[str, msgspec.Meta(min_length=1)]
    minmember: Annotated[int, msgspec.Meta(gt=0)]
    minresource: dict[str, str | float]
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    nodeselector: Any = None
    tolerations: Any = None
    affinity: Any = None
    topologyspreadconstraints: Any = None

    @property
    def size(self) -> Resources:
        """What one member's placeholder requests."""
        return {**+amounts(self.minresource), PODS: 1}


def read_groups(pod: Pod) -> list[TaskGroup]:
    """The task groups that the pod declares. Raises `BadInput` if they are invalid."""
    try:
        entries = msgspec.json.decode(
            pod.metadata.annotations.get(contract.TASK_GROUPS) or "[]", type=list[dict[str, Any]]
        )
        lowered = [{k.lower(): v for k, v in entry.items() if v is not None} for entry in entries]
        groups = msgspec.convert(lowered, list[TaskGroup])
    except (msgspec.MsgspecError, RecursionError) as error:
        raise BadInput(str(error)) from None
    for group in groups:
        if PODS in group.minresource or {"cpu", CPU} <= group.minresource.keys():
            raise BadInput(f"group {quote(group.name)} may not ask for pods, or both cpu and vcore")
        if not all(0 <= n * group.minmember < LARGEST for n in amounts(group.minresource).values()):
            raise BadInput(f"group {quote(group.name)} has an amount that is negative or too large")
    if len({group.name for group in groups}) < len(groups):
        raise BadInput("two groups have the same name")
    if sum(group.minmember for group in groups) > MAX_PLACEHOLDERS:
        raise BadInput(f"a gang has at most {MAX_PLACEHOLDERS:,} members")
    return groups


def for_core(pod: Pod, groups: list[TaskGroup]) -> TaskGroups:
    """The gang's total size, its style and its timeout."""
    words = pod.metadata.annotations.get(contract.PARAMETERS, "").split()
    given = dict(word.partition("=")[::2] for word in words)
    whole = {
        n: min(a, LARGEST) for n, a in total(times(g.size, g.minmember) for g in groups).items()
    }
    found = TaskGroups(whole, given.get("gangSchedulingStyle") == "Hard")
    if (seconds := given.get("placeholderTimeoutInSeconds", "")).isdecimal() and len(seconds) < 12:
        found.timeout = int(seconds) or found.timeout
    return found


def placeholder_name(app: str, originator: Pod, group: TaskGroup, index: int) -> str:
    """The name is deterministic, so that repeating a create makes no second pod."""
    digest = hashlib.sha256(f"{originator.metadata.uid}/{group.name}/{index}".encode()).hexdigest()
    return f"tg-{_as_name(app)[:28]}-{_as_name(group.name)[:20]}-{digest[:10]}"


def placeholder(
    name: str, app: str, queue: str, originator: Pod, group: TaskGroup, options: Mapping[str, str]
) -> bytes:
    """The JSON manifest of one placeholder pod."""
    own, spec = originator.metadata, originator.spec
    copied = (contract.TASK_GROUPS, contract.PARAMETERS, contract.USER)
    identity = {contract.APP_ID: app, contract.QUEUE: queue}
    requests = {
        "cpu" if name == CPU else name: str(amount) for name, amount in group.minresource.items()
    }
    security_ids = {
        field: options.get(f"service.placeholder{field[0].upper()}{field[1:]}", "")
        for field in ("runAsUser", "runAsGroup", "fsGroup")
    }
    container = {
        "name": "pause",
        "image": options.get("service.placeholderImage") or IMAGE,
        "resources": {"requests": requests, "limits": requests},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }
    manifest = {
        "metadata": {
            "name": name,
            "labels": group.labels
            | {k: v for k, v in identity.items() if _is_label(v)}
            | {PLACEHOLDER_LABEL: spec.scheduler_name},
            "annotations": group.annotations
            | {key: own.annotations[key] for key in copied if key in own.annotations}
            | identity
            | {contract.PLACEHOLDER: "true", contract.TASK_GROUP: group.name},
            "ownerReferences": _owners(originator),
        },
        "spec": {
            "schedulerName": spec.scheduler_name,
            "containers": [container],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": False,
            "priorityClassName": spec.priority_class_name,
            "imagePullSecrets": spec.image_pull_secrets,
            "nodeSelector": group.nodeselector,
            "tolerations": group.tolerations,
            "affinity": group.affinity,
            "topologySpreadConstraints": group.topologyspreadconstraints,
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
            | {
                field: int(text)
                for field, text in security_ids.items()
                if text.isdecimal() and len(text) < 11
            },
        },
    }
    return msgspec.json.encode(manifest)


def owned_by(manifest: bytes, owner: Pod) -> bytes:
    """The same manifest with another owner."""
    changed = msgspec.json.decode(manifest)
    changed["metadata"]["ownerReferences"] = _owners(owner)
    return msgspec.json.encode(changed)


def _owners(pod: Pod) -> list[dict[str, str]]:
    return [{"apiVersion": "v1", "kind": "Pod", "name": pod.metadata.name, "uid": pod.metadata.uid}]


def _as_name(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "-", text.lower())


def _is_label(text: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?", text))
