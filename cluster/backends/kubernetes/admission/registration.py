"""Tells the API server which requests to send to the webhook, and tries whether it does."""

from typing import Any

from raykorn.cluster.backends.kubernetes.session import Refused, Session, pod_url
from raykorn.protocol.launch import AdmissionSection, KubernetesSection

GROUP = "admissionregistration.k8s.io/v1"
MUTATING, VALIDATING = "MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"
PATH = "/review"
TIMEOUT = 10  # seconds for which the API server waits for an answer
PROBE, PROBE_ANSWER = "raykorn/admission-probe", "the probe has reached the webhook"

_RESOURCES = {
    "": ["pods", "replicationcontrollers"],
    "apps": ["deployments", "replicasets", "statefulsets", "daemonsets"],
    "batch": ["jobs", "cronjobs"],
}
_NAMESPACE = "kubernetes.io/metadata.name"
_ANNOTATIONS = "(has({0}.metadata.annotations) ? {0}.metadata.annotations : {{}})"
# Most updates, such as the removal of a finalizer, change nothing that we check.
_MAY_MATTER = (
    "request.operation == 'CREATE' || (request.kind.kind == 'Pod'"
    f" ? {_ANNOTATIONS.format('object')} != {_ANNOTATIONS.format('oldObject')}"
    " : object.spec != oldObject.spec)"
)


class Registration:
    def __init__(
        self, session: Session, settings: KubernetesSection, admission: AdmissionSection
    ) -> None:
        self._session = session
        self._settings = settings
        self._admission = admission

    async def apply(self, trusted: bytes) -> None:
        """The API server stores nothing if nothing has changed."""
        name = self._settings.own_objects_name
        for kind, webhooks in self._webhooks(trusted).items():
            body = {"apiVersion": GROUP, "kind": kind, "metadata": {"name": name}}
            query = {"fieldManager": "raykorn", "force": "true"}
            await self._session.request(
                "APPLY", self._url(kind), body | {"webhooks": webhooks}, TIMEOUT, **query
            )

    async def remove(self) -> None:
        for kind in (MUTATING, VALIDATING):
            await self._session.request("DELETE", self._url(kind), timeout=1)

    async def probe(self) -> str:
        """Why the API server does not call the webhook, or else an empty string.

        An API server that cannot reach it says nothing, and admits pods unchanged. So we ask it for
        a pod, as a dry run, that the webhook refuses.
        """
        pod = {
            "metadata": {"generateName": "raykorn-probe-", "labels": {PROBE: "true"}},
            "spec": {"containers": [{"name": "none", "image": "none"}]},
        }
        problem = f"the API server does not reach it at {self._settings.admission_url}"
        try:
            await self._session.request(
                "POST", pod_url(self._settings.namespace), pod, dryRun="All"
            )
        except Refused as error:
            return "" if PROBE_ANSWER in str(error) else f"{problem}: {error}"
        return problem

    def _url(self, kind: str) -> str:
        return f"/apis/{GROUP}/{kind.lower()}s/{self._settings.own_objects_name}"

    def _webhooks(self, trusted: bytes) -> dict[str, list[dict[str, Any]]]:
        """The selectors leave out kube-system and our own pod, so those never wait for us."""
        admission, own = self._admission, self._settings.namespace
        service = {
            "namespace": own,
            "name": admission.service,
            "port": admission.port,
            "path": PATH,
        }
        where = {"service": service} if admission.service else {"url": admission.url + PATH}
        common = {
            "clientConfig": where | {"caBundle": trusted},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": TIMEOUT,
        }
        for_pods = common | {
            "failurePolicy": admission.failure_policy,
            "rules": [_rule(group, resources) for group, resources in _RESOURCES.items()],
            "matchConditions": [{"name": "may-matter", "expression": _MAY_MATTER}],
        }
        elsewhere = {
            "name": "pods.admission.raykorn.local",
            "namespaceSelector": _selector(_NAMESPACE, "NotIn", "kube-system", own),
        }
        # Anyone can give a pod our label, so it exempts a pod only in our own namespace.
        at_home = {
            "name": "own-namespace.admission.raykorn.local",
            "namespaceSelector": _selector(_NAMESPACE, "In", own),
            "objectSelector": _selector("app", "NotIn", "raykorn"),
        }
        config_maps = {
            "name": "config.admission.raykorn.local",
            "failurePolicy": "Ignore",  # mending a ConfigMap must never need the scheduler
            "rules": [_rule("", ["configmaps"])],
            "namespaceSelector": _selector(_NAMESPACE, "In", own),
        }
        if own == "kube-system":  # there we see only the probe
            at_home["objectSelector"] = _selector(PROBE, "In", "true")
        return {
            MUTATING: [for_pods | elsewhere, for_pods | at_home],
            VALIDATING: [common | config_maps],
        }


def _rule(group: str, resources: list[str]) -> dict[str, object]:
    operations = ["CREATE", "UPDATE"]
    return {
        "apiGroups": [group],
        "apiVersions": ["v1"],
        "operations": operations,
        "resources": resources,
    }


def _selector(key: str, operator: str, *values: str) -> dict[str, object]:
    return {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}
