"""The keys of ray-config.yaml, and their validation. docs/operations.md describes each."""

import ipaddress
import os
import re
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from raykorn.protocol import tls
from raykorn.protocol.errors import quote
from raykorn.protocol.journal_url import PASSWORD_VARIABLE, split_password
from raykorn.protocol.notifications import Notifications
from raykorn.protocol.option_fields import with_options
from raykorn.protocol.options import OPTIONS
from raykorn.protocol.resources import CPU, DIVISIBLE, MEMORY, MILLI, Resources, canonical
from raykorn.protocol.schema import Bytes, Model, Report, Seconds, Text
from raykorn.protocol.units import parse_amount
from raykorn.protocol.yamlfile import Document, read_text

MAX_LOCAL_NODES = 32
MAX_COUNT = 10**5  # of CPUs or GPUs on a node
MAX_AMOUNT = 10**14  # Ray's own limit

_WORD = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"


def _check_word(text: str) -> str:
    if not re.fullmatch(_WORD, text):
        raise ValueError(f"{quote(text)} must be 1 to 63 letters or digits, with - _ . between")
    return text


def _check_label_name(text: str) -> str:
    prefix, _, name = text.rpartition("/")
    if prefix in ("ray.io", "raykorn") or not re.fullmatch(r"[a-z0-9.-]{0,253}", prefix):
        raise ValueError(f"{quote(prefix + '/')} cannot begin a label")
    _check_word(name)
    return text


def _parse_host(host: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if host == "localhost" else host))
    except ValueError:
        raise ValueError(f"{quote(host)} is not an IP address; 0.0.0.0 stands for all") from None


Word = Annotated[str, AfterValidator(_check_word)]


class NodeEntry(Model):
    """A node of a local cluster."""

    name: Word
    resources: dict[Text, Text] = {}
    labels: dict[Annotated[str, AfterValidator(_check_label_name)], Word] = {}

    @field_validator("resources")
    @classmethod
    def _check_resources(cls, resources: dict[str, str]) -> dict[str, str]:
        _parse_capacity(resources)
        return resources

    @property
    def capacity(self) -> Resources:
        return _parse_capacity(self.resources)


def _parse_capacity(resources: dict[str, str]) -> Resources:
    capacity = {}
    for key, text in resources.items():
        name = canonical(key)
        if name in capacity:
            raise ValueError(f"{quote(key)} names a resource that is already set")
        if not re.fullmatch(r"[\w./-]+", name) or name in ("object_store_memory", "bundle"):
            raise ValueError(f"{quote(key)} cannot name a resource")
        try:
            amount = capacity[name] = parse_amount(name, text)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
        if amount > (MAX_COUNT * MILLI if name in DIVISIBLE else MAX_AMOUNT):
            raise ValueError(f"{key}: {quote(text)} is more than a node can have")
        if name in DIVISIBLE and amount % MILLI:
            raise ValueError(
                f"{key}: a node has a whole number of {'CPUs' if name == CPU else 'GPUs'}"
            )
        if name == MEMORY and amount < 2**20:
            raise ValueError(f"{key}: {amount} bytes is too little; add a unit, as in 8Gi")
    return capacity


class RaySection(Model):
    address: Text = "local"  # "local" starts a cluster; "auto" or host:port joins a running one
    nodes: list[NodeEntry] = []  # of a local cluster
    unconfined: Literal["warn", "refuse"] = "warn"  # for a task that joins it without --ray
    drain_bad_nodes: bool = True  # those on which jobs fail that succeed elsewhere
    fence_after: Seconds = Field(60.0, ge=5, le=86400)  # see `LaunchConfig.fence_after`

    @field_validator("address")
    @classmethod
    def _check_address(cls, address: str) -> str:
        if address.startswith(("ray://", "http://", "https://")):
            raise ValueError("give the head's own host:port, usually port 6379, and not a URL")
        match = re.fullmatch(r"([\w.-]{1,253}|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", address, re.ASCII)
        if address not in ("local", "auto") and not (match and 0 < int(match[2]) < 2**16):
            raise ValueError(f"{quote(address)} is not local, auto or host:port")
        return address


class Tls(Model):
    cert: Text
    key: Text


class Listener(Model):
    """Where the HTTP API or the gRPC server listens."""

    host: Annotated[str, AfterValidator(_parse_host)] = "127.0.0.1"
    port: int | None = Field(None, ge=0, le=65535)
    tls: Tls | None = None
    allow_plaintext: bool = False  # allows a host other than loopback without TLS


class AdmissionSection(Model):
    """Where the admission webhook listens, and how the API server reaches it."""

    host: Annotated[str, AfterValidator(_parse_host)] = "127.0.0.1"
    port: int = Field(9089, ge=1, le=65535)
    url: Text = ""  # after `read_launch_config`, exactly one of these two is set
    service: Text = Field("", pattern=r"^([a-z]([a-z0-9-]{0,61}[a-z0-9])?)?$")
    failure_policy: Literal["Ignore", "Fail"] = "Ignore"

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        address = r"([A-Za-z0-9_.-]{1,253}|\[[0-9a-fA-F:.]{2,45}\])(?::([0-9]{1,5}))?"
        match = re.fullmatch(rf"https://{address}/?", url)
        if url and not (match and 0 < int(match[2] or 443) < 2**16):
            raise ValueError(f"{quote(url)} is not https://HOST or https://HOST:PORT")
        if match and match[1].startswith("["):
            _parse_host(match[1][1:-1])
        return url.removesuffix("/")


class KubernetesSection(Model):
    kubeconfig: Text = ""
    context: Text = ""
    scheduler_name: Text = "yunikorn"  # the schedulerName of the pods that we schedule
    namespace: Text = Field("yunikorn", pattern=r"^[a-z0-9-]{1,63}$")  # of the Lease and ConfigMaps
    lease: Seconds = Field(15.0, ge=3)  # the duration of the leader's Lease
    admission: AdmissionSection | None = None

    @property
    def own_objects_name(self) -> str:
        """Of the Lease, and of the webhook's Secret and registrations."""
        return f"raykorn-{self.scheduler_name}"

    @property
    def admission_url(self) -> str:
        """Where the API server calls the webhook. Empty if there is none."""
        if self.admission is None:
            return ""
        inside = f"https://{self.admission.service}.{self.namespace}.svc:{self.admission.port}"
        return self.admission.url or inside


@with_options({name: OPTIONS[name] for name in ("gpu", "memory", "bundles", "queue")})
class RayJobDefaults(Model):
    """The options of a job from Ray's Jobs API whose metadata does not give them."""

    cpu: Annotated[int, BeforeValidator(partial(parse_amount, CPU))] = Field(4 * MILLI, gt=0)
    gpu: int


class Defaults(Model):
    memory: Bytes = 128 * 2**20  # charged to a task that asks for no memory
    export: bool = False  # whether a task gets its submitter's environment, if the job does not say
    ray_job: RayJobDefaults = Field(default_factory=lambda: RayJobDefaults.model_validate({}))


class Retention(Model):
    jobs: int = Field(10_000, ge=1, le=10**9)  # how many finished jobs are kept
    logs: Seconds = Field(14 * 86400.0, gt=0)  # how long logs are kept
    log_size: Bytes = Field(64 * 2**20, ge=2**10)  # the cap on each stream of each attempt
    total_log_size: Bytes = Field(10 * 2**30, ge=2**20)  # the cap on all tasks' logs together
    failed_uploads: Seconds = 3 * 86400.0  # how long the files of an unsuccessful job are kept


class Supervision(Model):
    hang_timeout: Seconds = Field(20.0, ge=2)  # an actor that is silent this long is replaced


class IsolationSection(Model):
    cgroups: bool = False
    run_as_submitter: bool = False


class LaunchConfig(Model):
    backend: Literal["ray", "kubernetes", "simulated"] = "ray"
    ray: RaySection = Field(default_factory=RaySection)
    queues: Text = ""  # the path of a queues.yaml
    partition: Text = "default"  # which of that file's partitions to use
    api: Listener = Field(default_factory=Listener)
    grpc: Listener = Field(default_factory=Listener)
    kubernetes: KubernetesSection = Field(default_factory=KubernetesSection)
    defaults: Defaults = Field(default_factory=Defaults)
    retention: Retention = Field(default_factory=Retention)
    supervisor: Supervision = Field(default_factory=Supervision)
    notifications: Notifications = []
    isolation: IsolationSection = Field(default_factory=IsolationSection)
    journal: str = Field("", repr=False)  # a database's URL, which may have a password

    @field_validator("journal")
    @classmethod
    def _check_journal(cls, url: str) -> str:
        if url in ("", "sqlite"):
            return ""
        split_password(url)
        return url.strip()

    @property
    def fence_after(self) -> float:
        """How long a node may run tasks with no word of its cluster. 0 means for ever.

        No node of a local cluster can be cut off, unless from a standby, which needs PostgreSQL.
        So without that it applies there only if the file names it.
        """
        is_named = "fence_after" in self.ray.model_fields_set
        is_needed = is_named or self.ray.address != "local" or self.journal
        return self.ray.fence_after if is_needed else 0.0

    @property
    def withheld_variables(self) -> tuple[str, ...]:
        """They may hold the journal's password, so a task gets them only from its job's `env`."""
        return (PASSWORD_VARIABLE,) if self.journal else ()


def read_launch_config(path: Path) -> tuple[LaunchConfig, list[str]]:
    """The configuration, with its paths made absolute, and its warnings."""
    document = Document(read_text(path), str(path))
    report = Report(document)
    if isinstance(document.data, dict) and "partitions" in document.data:
        report.error(
            ("partitions",), "this is a queues.yaml; name it under `queues:` in a ray-config.yaml"
        )
        report.conclude()
    config = report.validate(LaunchConfig)
    if config.backend == "kubernetes" and config.ray.nodes:
        report.error(("ray", "nodes"), "the kubernetes backend takes its nodes from Kubernetes")
    if kubeconfig := config.kubernetes.kubeconfig:
        config.kubernetes.kubeconfig = str(path.absolute().parent / Path(kubeconfig).expanduser())
    if admission := config.kubernetes.admission:
        _check_admission(report, admission)
    if config.backend != "kubernetes":  # like the rest of that section, it is then not used
        config.kubernetes.admission = None
    if config.ray.address != "local" and config.ray.nodes:
        report.error(("ray", "nodes"), "a cluster that already runs has its own nodes")
    if config.ray.address != "local" and config.backend != "ray":
        report.error(("ray", "address"), f"the {config.backend} backend starts its own cluster")
    if config.backend == "ray" and len(config.ray.nodes) > MAX_LOCAL_NODES:
        report.error(("ray", "nodes"), f"a local cluster has at most {MAX_LOCAL_NODES} nodes")
    if config.backend != "ray" and (config.isolation.cgroups or config.isolation.run_as_submitter):
        report.error(("isolation",), f"the {config.backend} backend starts no process to isolate")
    names = set()
    for number, node in enumerate(config.ray.nodes):
        if node.name in names:
            report.error(("ray", "nodes", number, "name"), f"{quote(node.name)} is used twice")
        names.add(node.name)
    if config.queues:
        config.queues = str(path.parent / Path(config.queues).expanduser())
        if not Path(config.queues).exists():
            report.error(("queues",), f"there is no file {config.queues}")
    for section, listener in (("api", config.api), ("grpc", config.grpc)):
        _check_listener(report, section, listener, path.absolute().parent)
    return config, report.conclude()


def _check_admission(report: Report, admission: AdmissionSection) -> None:
    place = ("kubernetes", "admission")
    if admission.service and "host" not in admission.model_fields_set:
        admission.host = "0.0.0.0"  # a Service sends to the pod's own address
    if admission.url and admission.service:
        report.error((*place, "service"), "give either a url or a service, and not both")
    elif not (admission.url or admission.service):
        host = ipaddress.ip_address(admission.host)
        if host.is_unspecified:
            report.error((*place, "host"), f"{host} is no address to call; add a url or a service")
        admission.url = f"https://{f'[{host}]' if host.version == 6 else host}:{admission.port}"


def _check_listener(report: Report, section: str, listener: Listener, folder: Path) -> None:
    if files := listener.tls:
        cert, key = (folder / os.path.expanduser(name) for name in (files.cert, files.key))
        files.cert, files.key = str(cert), str(key)
        if problem := tls.find_problem(cert, key):
            setting, cause = problem
            report.error((section, "tls", setting), cause)
    elif not (listener.allow_plaintext or ipaddress.ip_address(listener.host).is_loopback):
        report.error(
            (section, "host"),
            f"{listener.host} is not a loopback address, so tokens would cross the network in the"
            f" clear; set {section}.tls with a cert and a key, or {section}.allow_plaintext: true",
        )
