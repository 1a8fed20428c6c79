"""YuniKorn's `admissionController.*` settings, with its defaults."""

from collections.abc import Mapping

import re2

from raykorn.protocol.errors import quote
from raykorn.protocol.kubernetes import contract
from raykorn.protocol.kubernetes.objects import Namespace
from raykorn.protocol.queues.rules import compile_pattern

FILTERING, ACCESS = "admissionController.filtering.", "admissionController.accessControl."
ENABLE = f"{contract.DOMAIN}namespace.enableYuniKorn"
GENERATE_ID = f"{contract.DOMAIN}namespace.generateAppId"
MAX_PATTERNS = 256  # in one setting


class Patterns:
    """Regular expressions with commas between them. Raises re2.error."""

    def __init__(self, text: str) -> None:
        self._compiled = [compile_pattern(one.strip()) for one in text.split(",") if one.strip()]

    def __bool__(self) -> bool:
        return bool(self._compiled)

    def match(self, *names: str) -> bool:
        return any(pattern.search(name) for pattern in self._compiled for name in names)


class AdmissionSettings:
    def __init__(self, options: Mapping[str, str]) -> None:
        """A value that cannot be read is noted in `problems`, and its default is used."""
        self._options = options
        self.problems: list[str] = []
        self.keys: list[str] = []  # all that are known
        self._processed = self._patterns(f"{FILTERING}processNamespaces")
        self._bypassed = self._patterns(f"{FILTERING}bypassNamespaces", "^kube-system$")
        self._labelled = self._patterns(f"{FILTERING}labelNamespaces")
        self._unlabelled = self._patterns(f"{FILTERING}noLabelNamespaces")
        self.unique_ids = self._boolean(contract.UNIQUE_IDS, False)
        self.bypass_auth = self._boolean(f"{ACCESS}bypassAuth", False)
        self._trusts_controllers = self._boolean(f"{ACCESS}trustControllers", True)
        self.controllers = self._patterns(
            f"{ACCESS}systemUsers", "^system:serviceaccount:kube-system:"
        )
        self._external_users = self._patterns(f"{ACCESS}externalUsers")
        self._external_groups = self._patterns(f"{ACCESS}externalGroups")

    def processes(self, namespace: Namespace) -> bool:
        """Whether the namespace's pods are given to this scheduler."""
        return _selects(namespace, ENABLE, self._processed, self._bypassed)

    def labels(self, namespace: Namespace) -> bool:
        """Whether its pods get an application id if they have none."""
        return _selects(namespace, GENERATE_ID, self._labelled, self._unlabelled)

    def may_name_others(self, user: str, groups: list[str]) -> bool:
        """Whether this caller may say which user a pod belongs to."""
        is_trusted = self._trusts_controllers and self.controllers.match(user)
        return (
            is_trusted or self._external_users.match(user) or self._external_groups.match(*groups)
        )

    def _patterns(self, key: str, default: str = "") -> Patterns:
        self.keys.append(key)
        text = self._options.get(key, "").strip() or default
        if text.count(",") >= MAX_PATTERNS:
            self.problems.append(f"{key}: it may have at most {MAX_PATTERNS} patterns")
            return Patterns(default)
        try:
            return Patterns(text)
        except re2.error as error:
            cause = quote(error.args[0].decode(errors="replace"))
            self.problems.append(f"{key}: {quote(text)} is not a list of RE2 patterns: {cause}")
            return Patterns(default)

    def _boolean(self, key: str, default: bool) -> bool:
        self.keys.append(key)
        text = self._options.get(key, "").strip()
        if text and text.lower() not in contract.BOOLEANS:
            self.problems.append(f"{key}: must be true or false, not {quote(text)}")
        return contract.BOOLEANS.get(text.lower(), default)


def _selects(namespace: Namespace, annotation: str, wanted: Patterns, unwanted: Patterns) -> bool:
    """The namespace's own annotation overrides the lists. An empty `wanted` stands for all."""
    name, said = namespace.path, namespace.metadata.annotations.get(annotation, "")
    by_lists = (not wanted or wanted.match(name)) and not unwanted.match(name)
    return contract.BOOLEANS.get(said.lower(), by_lists)
