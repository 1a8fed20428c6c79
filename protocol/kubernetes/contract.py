"""Reads YuniKorn's labels and annotations on pods, namespaces and priority classes."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress

from raykorn.protocol.kubernetes.objects import Namespace, Pod, PriorityClass
from raykorn.protocol.kubernetes.size import amounts
from raykorn.protocol.resources import GPU, MILLI
from raykorn.protocol.units import parse_duration

DOMAIN = "yunikorn.apache.org/"
APP_ID, QUEUE, USER = f"{DOMAIN}app-id", f"{DOMAIN}queue", f"{DOMAIN}user.info"
TASK_GROUP, TASK_GROUPS = f"{DOMAIN}task-group-name", f"{DOMAIN}task-groups"
PARAMETERS = f"{DOMAIN}schedulingPolicyParameters"
PLACEHOLDER = f"internal.{DOMAIN}placeholder"
ALLOW_PREEMPTION = f"{DOMAIN}allow-preemption"
UNIQUE_IDS = "admissionController.filtering.generateUniqueAppId"
UNIQUE_SUFFIX = "-uniqueautogen"  # it stands for the pod's UID, which admission cannot know yet
VOLUME_BIND_TIMEOUT = "service.volumeBindTimeout"
BOOLEANS = dict.fromkeys(("true", "t", "1"), True) | dict.fromkeys(("false", "f", "0"), False)
NOBODY = "nobody"
MAX_NAME_LENGTH = 512  # of an application's id, a user or a group


def app_ids(pod: Pod) -> list[str]:
    """Every application id that the pod names, in order of precedence."""
    labels, annotations = pod.metadata.labels, pod.metadata.annotations
    named = (
        labels.get(APP_ID),
        annotations.get(APP_ID),
        *map(labels.get, ("applicationId", "spark-app-selector")),
    )
    return list(dict.fromkeys(filter(None, named)))


def queues(pod: Pod) -> list[str]:
    """Every queue that the pod names, in order of precedence."""
    labels, annotations = pod.metadata.labels, pod.metadata.annotations
    return list(
        dict.fromkeys(
            filter(None, (labels.get(QUEUE), annotations.get(QUEUE), labels.get("queue")))
        )
    )


def app_id(pod: Pod, options: Mapping[str, str]) -> str:
    """The id that the pod names, or else the one that YuniKorn would generate."""
    namespace, uid = pod.metadata.namespace, pod.metadata.uid
    for named in app_ids(pod):
        if not is_name(named):  # an annotation may hold what the journal cannot
            return f"app-{hashlib.sha256(named.encode()).hexdigest()[:32]}"
        stem = named.removesuffix(UNIQUE_SUFFIX)
        return named if stem == named else f"{stem[:26]}-{uid}"
    if is_true(options.get(UNIQUE_IDS)):
        return f"{namespace[:26]}-{uid}"
    return namespace_app_id(namespace)


def namespace_app_id(namespace: str) -> str:
    return f"yunikorn-{namespace}-autogen"[:63]


def user_and_groups(pod: Pod) -> tuple[str, list[str]]:
    """A pod whose annotation is missing or malformed belongs to `nobody`."""
    text = pod.metadata.annotations.get(USER)
    return (text and read_user(text)) or (NOBODY, [])


def read_user(text: str) -> tuple[str, list[str]] | None:
    """The user and the groups in a `user.info` annotation, or None if it is malformed."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        info = json.loads(text)
        user, groups = info["user"], info.get("groups") or []
        if user and isinstance(groups, list) and all(map(is_name, [user, *groups])):
            return user, groups
    return None


def is_name(text: str) -> bool:
    return text.isprintable() and len(text) <= MAX_NAME_LENGTH


def allocation_tags(pod: Pod) -> dict[str, str]:
    """How YuniKorn's REST API describes the pod."""
    about = pod.metadata
    tags = {f"kubernetes.io/label/{key}": value for key, value in about.labels.items()}
    tags["kubernetes.io/meta/namespace"] = about.namespace
    tags["kubernetes.io/meta/podName"] = about.name
    return tags


def volume_bind_timeout(options: Mapping[str, str]) -> float:
    """Raises BadInput."""
    return parse_duration(options.get(VOLUME_BIND_TIMEOUT) or "10m")


def is_placeholder(pod: Pod) -> bool:
    return is_true(pod.metadata.annotations.get(PLACEHOLDER))


def is_preemptible(pod: Pod, priority_class: PriorityClass | None) -> bool:
    """The pod's annotation overrides its priority class's. With neither, it is preemptible."""
    sources = filter(None, (pod, priority_class))
    values = (source.metadata.annotations.get(ALLOW_PREEMPTION) for source in sources)
    return next((value == "true" for value in values if value in ("true", "false")), True)


def required_node(pod: Pod) -> str:
    """The node that a DaemonSet's pod names in its affinity. Other pods have none."""
    affinity = pod.spec.affinity and pod.spec.affinity.node_affinity.required
    if affinity and any(
        owner.get("kind") == "DaemonSet" for owner in pod.metadata.owner_references
    ):
        for term in affinity.node_selector_terms or ():
            for one in term.match_fields:
                if (one.key, one.operator, len(one.values)) == ("metadata.name", "In", 1):
                    return one.values[0]
    return ""


def namespace_tags(namespace: Namespace) -> dict[str, str]:
    """The application tags that placement rules read, and that give a dynamic queue its quota."""
    annotations = {
        k.removeprefix(DOMAIN): v
        for k, v in namespace.metadata.annotations.items()
        if k.startswith(DOMAIN)
    }
    legacy = {
        name: annotations[key]
        for name in ("cpu", "memory")
        if (key := f"namespace.max.{name}") in annotations
    }
    tags = {
        "namespace": namespace.metadata.name,
        "namespace.parentqueue": annotations.get("parentqueue"),
        "namespace.resourcequota": _quota(annotations.get("namespace.quota", json.dumps(legacy))),
        "namespace.resourceguaranteed": _quota(annotations.get("namespace.guaranteed", "{}")),
        "namespace.resourcemaxapps": annotations.get("namespace.maxApps"),
    }
    return {name: value for name, value in tags.items() if value}


def is_true(text: str | None) -> bool:
    return BOOLEANS.get((text or "").lower(), False)


def _quota(text: str) -> str:
    """A quota annotation as a tag. As in YuniKorn, one that cannot be parsed sets no quota."""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        found = amounts(json.loads(text)).items()
        whole = {name: {"value": n // MILLI if name == GPU else n} for name, n in found}
        return json.dumps({"resources": whole}) if whole else ""
    return ""
