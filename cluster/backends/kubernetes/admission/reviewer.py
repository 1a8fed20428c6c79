"""Answers the API server's reviews. It watches the objects that the answers depend on."""

import asyncio
from contextlib import suppress
from typing import Any, Generic
from urllib.parse import quote as quote_for_url

import msgspec

from raykorn.actors.runtime.lifecycle import Background, in_thread
from raykorn.cluster.backends.kubernetes import configmaps
from raykorn.cluster.backends.kubernetes.admission import registration
from raykorn.cluster.backends.kubernetes.admission import rules as r
from raykorn.cluster.backends.kubernetes.admission.settings import (
    ACCESS,
    FILTERING,
    AdmissionSettings,
)
from raykorn.cluster.backends.kubernetes.connection import ConnectionConfig
from raykorn.cluster.backends.kubernetes.decoding import decode
from raykorn.cluster.backends.kubernetes.informer import PATHS, Informer, Kind
from raykorn.cluster.backends.kubernetes.session import Refused, Session
from raykorn.protocol.errors import BadInput, Forbidden, quote
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import contract
from raykorn.protocol.kubernetes.objects import ConfigMap, Metadata, Namespace, Part, PriorityClass
from raykorn.protocol.schema import suggest

MAX_WARNINGS = 20


class KindName(Part):
    kind: str


class AdmissionRequest(Part):
    uid: str
    kind: KindName
    operation: str
    object: msgspec.Raw
    old_object: msgspec.Raw = msgspec.Raw(b"null")
    namespace: str = ""
    user_info: r.UserInfo = msgspec.field(default_factory=r.UserInfo)


class ByName(Generic[Kind]):
    """The objects of one kind that has no namespace."""

    def __init__(self, session: Session, kind: type[Kind]) -> None:
        self._session, self._kind = session, kind
        self._informer = Informer(session, kind)
        self._found: dict[str, Kind] = {}

    async def load(self) -> None:
        self._apply(await self._informer.load())

    async def watch(self) -> None:
        await self._informer.watch(self._apply)

    async def get(self, name: str) -> Kind | None:
        """One `kubectl apply` can create an object and use it before the watch has shown it."""
        if name and name not in self._found:
            url = f"{PATHS[self._kind]}/{quote_for_url(name, safe='')}"
            with suppress(Refused, msgspec.ValidationError):
                reply = await self._session.request("GET", url, timeout=5)
                return decode(reply, self._kind)
        return self._found.get(name)

    def _apply(self, events: list[k.Event]) -> None:
        for event in events:
            if isinstance(event, k.Changed) and isinstance(event.object, self._kind):
                self._found[event.object.path] = event.object
            elif isinstance(event, k.Deleted):
                self._found.pop(event.object.path, None)


class Reviewer:
    def __init__(self, session: Session, config: ConnectionConfig) -> None:
        self._session = session
        self._config = config
        self._namespaces = ByName(session, Namespace)
        self._priority_classes = ByName(session, PriorityClass)
        self._maps = configmaps.informers(session, config.settings.namespace)
        self._checking = asyncio.Lock()  # a large queue file takes seconds, so one at a time
        self.rules = r.Rules(AdmissionSettings({}), config.settings.scheduler_name, own_user="")

    async def start(self, background: Background) -> None:
        """If it raises, it may be called again."""
        path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
        review = msgspec.json.decode(await self._session.request("POST", path, {}))
        self.rules = self.rules._replace(own_user=review["status"]["userInfo"]["username"])
        await self._namespaces.load()
        await self._priority_classes.load()
        for informer in self._maps:
            await informer.load()
        self._read_settings()
        background.spawn(self._namespaces.watch())
        background.spawn(self._priority_classes.watch())
        for informer in self._maps:
            background.spawn(informer.watch(lambda _: self._read_settings()))

    async def answer(self, request: AdmissionRequest) -> dict[str, Any]:
        """An AdmissionResponse. Raises Unavailable."""
        verdict: dict[str, Any] = {"uid": request.uid, "allowed": True}
        try:
            if request.kind.kind == "ConfigMap":
                verdict["warnings"] = (await self._check_config_map(request))[:MAX_WARNINGS]
            elif patch := await self._admit(request):
                verdict |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(patch)}
        except (BadInput, msgspec.ValidationError) as error:
            code = 403 if isinstance(error, Forbidden) else 400
            verdict |= {"allowed": False, "status": {"code": code, "message": str(error)}}
        return verdict

    def _read_settings(self) -> None:
        with suppress(BadInput):  # the shim reports a ConfigMap that cannot be read
            options = configmaps.read_options(configmaps.cached(self._maps))
            self.rules = self.rules._replace(settings=AdmissionSettings(options))

    async def _admit(self, request: AdmissionRequest) -> r.Patch:
        new = decode(request.object, r.Subject)
        old = decode(request.old_object, r.Subject) if request.operation == "UPDATE" else None
        if registration.PROBE in new.labels:
            raise Forbidden(registration.PROBE_ANSWER)
        namespace = await self._namespaces.get(request.namespace)
        return self.rules.admit(
            r.Request(
                request.kind.kind,
                new,
                old,
                request.user_info,
                namespace or Namespace(Metadata(request.namespace)),
                await self._priority_classes.get(new.spec.priority_class_name),
            )
        )

    async def _check_config_map(self, request: AdmissionRequest) -> list[str]:
        """It is checked together with the other one. Returns warnings, or raises BadInput."""
        new = decode(request.object, ConfigMap)
        old = decode(request.old_object, ConfigMap) if request.operation == "UPDATE" else None
        namespace = self._config.settings.namespace
        is_ours = request.namespace == namespace and new.metadata.name in configmaps.NAMES
        if not is_ours or (old and (old.data, old.binary_data) == (new.data, new.binary_data)):
            return []
        async with self._checking:
            # The watch may not have shown the other one yet, if both are applied together.
            fresh = configmaps.informers(self._session, namespace)
            for informer in fresh:
                await informer.load()
            by_name = {one.metadata.name: one for one in (*configmaps.cached(fresh), new)}
            maps = [by_name[name] for name in configmaps.NAMES if name in by_name]
            return await in_thread(lambda: _check(maps, new.metadata.name, self._config))


def _check(maps: list[ConfigMap], name: str, config: ConnectionConfig) -> list[str]:
    read, warnings = configmaps.read_settings(maps, config.fallback_queues, config.partition)
    settings = AdmissionSettings(read.options)
    problems = list(settings.problems)
    try:
        contract.volume_bind_timeout(read.options)
    except BadInput as error:
        problems.append(f"{contract.VOLUME_BIND_TIMEOUT}: {error}")
    if problems:
        raise BadInput("\n".join(f"ConfigMap {name}: {problem}" for problem in problems))
    ours = (key for key in read.options if key.startswith((FILTERING, ACCESS)))
    unknown = [key for key in ours if key not in settings.keys][:MAX_WARNINGS]
    return warnings + [
        f"{quote(key)} has no effect{suggest(key, settings.keys)}" for key in unknown
    ]
