"""A real Kubernetes control plane on loopback, with no kubelet."""

import http.client
import json
import secrets
import ssl
import subprocess
import threading
from contextlib import closing, suppress
from pathlib import Path

import yaml

from tests.support import eventually, need, reserved_port

ROOT = Path(__file__).parents[4]
CLUSTER_WIDE = {"Namespace", "Node", "PersistentVolume", "PriorityClass"}
CLUSTER_WIDE |= {"ClusterRole", "ClusterRoleBinding", "StorageClass", "CSIDriver", "CSINode"}
CLUSTER_WIDE |= {"MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"}
CONTROLLERS = """job,cronjob,deployment,replicaset,replicationcontroller,statefulset,daemonset,
    garbagecollector,disruption,persistentvolume-binder,ephemeral-volume,pvc-protection,pv-protection"""
USERS = {"ann": "vision", "bob": "speech"}  # with their groups; they may do anything
PODS = "/api/v1/pods"


class Refused(Exception):
    pass


def path_of(manifest, namespace="default"):
    """The API path of the collection that the manifest belongs in."""
    version, kind = manifest["apiVersion"], manifest["kind"]
    namespace = manifest["metadata"].get("namespace", namespace)
    within = "" if kind in CLUSTER_WIDE else f"/namespaces/{namespace}"
    plural = (kind.lower() + ("es" if kind.endswith("s") else "s")).replace("tys", "ties")
    return f"/{'apis' if '/' in version else 'api'}/{version}{within}/{plural}"


def url_of(found):
    metadata = found["metadata"]
    return f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"


class ControlPlane:
    def __init__(self, folder):
        for program in ("etcd", "kube-apiserver", "kube-controller-manager", "openssl"):
            need(program)
        self.folder = folder
        self.port, self.token = reserved_port(), secrets.token_hex(16)
        self.ca = folder / "certs" / "apiserver.crt"
        self._etcd = f"http://127.0.0.1:{reserved_port()}"
        self._processes = {}
        self._connections = {}  # by thread

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in list(self._processes):
            self.kill(name)
        for connection in self._connections.values():
            connection.close()

    def start(self):
        peer = f"http://127.0.0.1:{reserved_port()}"
        users = f'{self.token},admin,1,"system:masters"\n{self.token[::-1]},system:kube-scheduler,2'
        for name, group in USERS.items():
            users += f'\n{self.token_of(name)},{name},{name},"{group},system:masters"'
        (self.folder / "tokens.csv").write_text(users)
        key = "openssl ecparam -name prime256v1 -genkey -noout -out sa.key"
        # It is its own authority, as the API server trusts whatever that file holds.
        client = """openssl req -x509 -new -key sa.key -days 2 -subj /CN=carol/O=system:masters
            -out client.crt"""
        for command in (key, client):
            subprocess.run(command.split(), cwd=self.folder, check=True)
        self._spawn(
            f"""etcd --data-dir=etcd --unsafe-no-fsync --initial-cluster=default={peer}
            --listen-client-urls={self._etcd} --advertise-client-urls={self._etcd}
            --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}"""
        )
        self.start_api_server()
        self.admin = self.kubeconfig("admin", {"token": self.token})
        self.apply(ROOT / "deploy" / "rbac.yaml")

    def token_of(self, user):
        return f"{user}-{self.token}"

    def start_api_server(self):
        self._spawn(
            f"""kube-apiserver --etcd-servers={self._etcd} --bind-address=127.0.0.1
            --secure-port={self.port} --advertise-address=127.0.0.1 --cert-dir=certs
            --client-ca-file=client.crt
            --endpoint-reconciler-type=none --token-auth-file=tokens.csv --authorization-mode=RBAC
            --service-cluster-ip-range=10.0.0.0/24 --service-account-key-file=sa.key
            --service-account-signing-key-file=sa.key --service-account-issuer=https://127.0.0.1
            --disable-admission-plugins=ServiceAccount,TaintNodesByCondition"""
        )

        def is_ready():
            with suppress(OSError, Refused):
                return self.text("GET", "/readyz") and self.call(
                    "GET", "/api/v1/namespaces/default"
                )

        eventually(is_ready)

    def start_controllers(self):
        """Each has its own account, as in a real cluster, where the webhook trusts those."""
        if "kube-controller-manager" in self._processes:
            return
        self._spawn(
            f"""kube-controller-manager --kubeconfig={self.admin.name} --leader-elect=false
            --secure-port=0 --controllers={"".join(CONTROLLERS.split())}
            --use-service-account-credentials --kube-api-qps=500 --kube-api-burst=500"""
        )

    def start_kube_scheduler(self):
        need("kube-scheduler")
        own = self.kubeconfig("kube-scheduler", {"token": self.token[::-1]})  # also under RBAC
        settings = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": {"leaderElect": False},
            "clientConnection": {"kubeconfig": str(own), "qps": 5000, "burst": 5000},
        }
        (self.folder / "scheduler.json").write_text(json.dumps(settings))
        self._spawn("kube-scheduler --config=scheduler.json --secure-port=0")

    def kill(self, name):
        process = self._processes.pop(name)
        process.kill()
        process.wait()

    def kubeconfig(self, name, user, server=None):
        cluster = {
            "server": f"https://127.0.0.1:{self.port}",
            "certificate-authority": str(self.ca),
        }
        settings = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": {"server": server} if server else cluster}],
            "users": [{"name": "it", "user": user}],
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(settings))
        return path

    def service_account_token(self):
        """A new token of the service account in deploy/rbac.yaml."""
        path = "/api/v1/namespaces/yunikorn/serviceaccounts/raykorn/token"
        return self.call("POST", path, {"spec": {}})["status"]["token"]

    def connect(self):
        trust = ssl.create_default_context(cafile=self.ca)
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=trust, timeout=120)

    def text(self, method, path, body=None, token=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token or self.token}", "Content-Type": kind}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        for is_last in (False, True):  # the kept connection may be to a server that has gone
            connection = self._connections.pop(threading.get_ident(), None) or self.connect()
            try:
                connection.request(method, path, data, headers)
                text = (response := connection.getresponse()).read()
                break
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                if is_last:
                    raise OSError(error) from None
        self._connections[threading.get_ident()] = connection
        if response.status >= 300:
            raise Refused(f"{method} {path}: {text.decode()}")
        return text

    def call(self, method, path, body=None, user=None):
        return json.loads(self.text(method, path, body, user and self.token_of(user)))

    def items(self, path):
        return self.call("GET", path)["items"]

    def create(self, manifest, namespace="default", user=None):
        return self.call("POST", path_of(manifest, namespace), manifest, user)

    def apply(self, file, namespace="default"):
        return [self.create(one, namespace) for one in yaml.safe_load_all(file.read_text())]

    def delete_pods_and_nodes(self, query=""):
        def no_pod_is_left():
            namespaces = {found["metadata"]["namespace"] for found in self.items(PODS)}
            for namespace in namespaces:
                self.call("DELETE", f"/api/v1/namespaces/{namespace}/pods?{query}")
            return not namespaces

        eventually(no_pod_is_left)
        self.call("DELETE", "/api/v1/nodes")

    def watch(self, path):
        """Yields the whole list, and then each change, until the server ends the stream."""
        listing = self.call("GET", path)
        yield "LISTED", listing["items"]
        with closing(self.connect()) as connection:
            query = f"watch=true&resourceVersion={listing['metadata']['resourceVersion']}"
            connection.request(
                "GET", f"{path}?{query}", None, {"Authorization": f"Bearer {self.token}"}
            )
            for line in map(json.loads, connection.getresponse()):
                if line.get("type", "ERROR") == "ERROR":
                    return
                yield line["type"], line["object"]

    def _spawn(self, command):
        name, *_ = words = command.split()
        with (self.folder / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(words, cwd=self.folder, stdout=log, stderr=log)
