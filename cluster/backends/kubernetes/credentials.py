"""Finds the API server and our credentials, in a kubeconfig or in a pod's service account.

kubernetes-asyncio reads both. But it would run a credential plugin with no timeout, and copy keys
to temporary files that a killed process leaves behind. So we do those two parts for it.
"""

import asyncio
import base64
import os
import signal
import ssl
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config import load_incluster_config
from kubernetes_asyncio.config.kube_config import KubeConfigLoader, KubeConfigMerger

from raykorn.actors.runtime.timeouts import async_timeout
from raykorn.protocol.errors import BadInput, describe
from raykorn.protocol.kubernetes.objects import Part
from raykorn.protocol.launch import KubernetesSection
from raykorn.protocol.tls import memory_file

PLUGIN_TIMEOUT = 30.0
RENEW_AFTER = 0.8  # of the time for which a plugin's answer is valid


class Credentials(NamedTuple):
    server: str  # its URL
    server_name: str | None  # the name in its certificate, if that is not the URL's
    proxy: str | None
    tls: ssl.SSLContext
    authorization: str  # the header's value; empty with a client certificate
    renew_at: float  # when the plugin is to run again


class PluginStatus(Part):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class PluginOutput(Part):
    status: PluginStatus


class CredentialSource:
    def __init__(self, settings: KubernetesSection, environment: Mapping[str, str]) -> None:
        """The environment is that of `up`. An actor's own has another HOME."""
        self._settings = settings
        self._environment = environment
        self._in_cluster = not settings.kubeconfig and "KUBERNETES_SERVICE_HOST" in environment
        usual = os.path.join(environment.get("HOME") or Path.home(), ".kube", "config")
        self._paths = settings.kubeconfig or environment.get("KUBECONFIG") or usual
        self._plugin_answer: tuple[object, PluginStatus] | None = None  # and the plugin's settings
        self._renew_at = float("inf")
        self._tls: tuple[object, ssl.SSLContext] | None = None  # and what it was made from

    async def load(self, were_refused: bool) -> Credentials:
        """Files are read each time. A plugin runs only if its answer is old, or was refused."""
        if were_refused or time.time() >= self._renew_at:
            self._plugin_answer = None
        found = Configuration()
        try:
            with ExitStack() as files:
                if self._in_cluster:
                    load_incluster_config(found, environ=self._environment)
                else:
                    await self._read_kubeconfig(found, files)
                tls = self._tls_context(found)
        except Exception as error:  # the library raises whatever a malformed file leads to
            where = "the pod's service account" if self._in_cluster else self._paths
            raise BadInput(f"cannot use {where}: {describe(error)}") from None
        renew_at = self._renew_at if self._plugin_answer else float("inf")
        header = found.api_key.get("BearerToken", "").strip()
        return Credentials(
            found.host or "", found.tls_server_name, found.proxy, tls, header, renew_at
        )

    async def _read_kubeconfig(self, into: Configuration, files: ExitStack) -> None:
        merger = KubeConfigMerger(self._paths)
        if merger.config is None:
            raise BadInput("there is no such file")
        # As for kubectl, the first file that names a context decides. The library takes the last.
        named = (one.get("current-context") for one in merger.config_files.values())
        context = self._settings.context or next(filter(None, named), None)
        merged: Any = merger.config
        chosen = merged["contexts"].get_with_name(context)["context"]
        cluster = merged["clusters"].get_with_name(chosen["cluster"])["cluster"].value
        if entry := merged["users"].get_with_name(chosen.safe_get("user"), safe=True):
            user = entry.value.setdefault("user", {})
            entry.name = "users"  # the library's name for it, which errors show, holds its secrets
            if plugin := user.pop("exec", None):
                user |= await self._ask_plugin(plugin, Path(entry.path).parent, cluster)
            _move_to_memory(user, "client-certificate", files)
            _move_to_memory(user, "client-key", files)
        _move_to_memory(cluster, "certificate-authority", files)
        await KubeConfigLoader(merged, context, config_base_path=None).load_and_set(into)

    async def _ask_plugin(
        self, plugin: dict[str, Any], folder: Path, cluster: dict[str, Any]
    ) -> dict[str, Any]:
        """Its answer, as the keys of a kubeconfig's user."""
        if self._plugin_answer is None or self._plugin_answer[0] != plugin:
            status = await _run_plugin(plugin, folder, cluster, self._environment)
            self._plugin_answer, self._renew_at = (plugin, status), float("inf")
            if expiry := status.expiration_timestamp:
                now = time.time()
                self._renew_at = now + RENEW_AFTER * (expiry.timestamp() - now)
        status = self._plugin_answer[1]
        keys = {
            "token": status.token,
            "client-certificate-data": base64.b64encode(status.client_certificate_data.encode()),
            "client-key-data": base64.b64encode(status.client_key_data.encode()),
        }
        return {key: value for key, value in keys.items() if value}

    def _tls_context(self, found: Configuration) -> ssl.SSLContext:
        """The same context while its files are the same, so that connections are kept."""
        paths = (found.ssl_ca_cert, found.cert_file, found.key_file)
        made_from = (found.verify_ssl, [path and Path(path).read_bytes() for path in paths])
        if self._tls is None or self._tls[0] != made_from:
            context = ssl.create_default_context(cafile=found.ssl_ca_cert)
            # Python 3.13 would refuse older clusters' certificates, which kubectl accepts.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if found.cert_file:
                context.load_cert_chain(found.cert_file, found.key_file, password="")
            if not found.verify_ssl:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            self._tls = (made_from, context)
        return self._tls[1]


def _move_to_memory(section: dict[str, Any], key: str, files: ExitStack) -> None:
    if data := section.pop(f"{key}-data", None):
        section[key] = files.enter_context(memory_file(base64.b64decode(data)))


async def _run_plugin(
    plugin: dict[str, Any], folder: Path, cluster: dict[str, Any], environment: Mapping[str, str]
) -> PluginStatus:
    command = plugin["command"]
    spec: dict[str, Any] = {"interactive": False}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = cluster
    request = {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": spec}
    variables = {one["name"]: str(one["value"]) for one in plugin.get("env") or ()}
    variables["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()
    process = await asyncio.create_subprocess_exec(
        folder / command if os.sep in command else command,
        *map(str, plugin.get("args") or ()),
        env={**environment, **variables},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,  # so that a wrapper's children can be killed with it
    )
    try:
        async with async_timeout(PLUGIN_TIMEOUT):
            output, errors = await process.communicate()
    except BaseException as error:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
        if isinstance(error, asyncio.TimeoutError):
            raise BadInput(f"{command} did not answer within {PLUGIN_TIMEOUT:g}s") from None
        raise
    if process.returncode:
        cause = errors.decode(errors="replace").strip()[-500:]
        raise BadInput(f"{command} exited with {process.returncode}: {cause}")
    return msgspec.json.decode(output, type=PluginOutput).status
