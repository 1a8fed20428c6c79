"""One control plane and one scheduler, which all the tests of Kubernetes share."""

import os

import pytest

from tests.cluster.backends.kubernetes.control_plane import ControlPlane
from tests.cluster.backends.kubernetes.harness import Harness, configure
from tests.cluster.backends.kubernetes.proxy import Proxy
from tests.cluster.live import Cluster
from tests.support import reserved_port

# In seconds. A delay exposes tests that assume that the scheduler's watches are up to date.
API_DELAY = float(os.environ.get("RAYKORN_TEST_API_DELAY", 0))


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as plane:
        plane.start()
        yield plane


@pytest.fixture(scope="session")
def plane(control_plane):
    return control_plane


@pytest.fixture(scope="session")
def proxy(plane):
    with Proxy(plane, API_DELAY) as proxy:
        yield proxy
        proxy.shutdown()


@pytest.fixture(scope="session")
def delaying_proxy_url(proxy):
    """None if the scheduler is to go straight to the API server."""
    return proxy.url if API_DELAY else None


@pytest.fixture(scope="session")
def kubeconfig(plane, delaying_proxy_url):
    """A module may override this fixture."""
    return plane.kubeconfig("raykorn", {"token": plane.service_account_token()}, delaying_proxy_url)


@pytest.fixture(scope="session")
def admission():
    """The webhook is on, as it is in the manifests. A module may override this fixture."""
    return {"port": reserved_port()}


@pytest.fixture(scope="session")
def shared_scheduler(plane, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("scheduler")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def scheduler(shared_scheduler, kubeconfig, admission):
    """It is restarted only for a module that has other settings."""
    cluster = shared_scheduler
    if configure(cluster, kubeconfig, admission):
        cluster.run("down", "--keep-tasks")
        cluster.up()
    return cluster


@pytest.fixture(scope="module")
def harness(plane, scheduler):
    plane.start_controllers()
    harness = Harness(plane, scheduler)
    yield harness
    harness.kubelet.stop()


@pytest.fixture
def kube(harness):
    """The harness, in a new namespace. The scheduler is audited after the test."""
    harness.new_namespace()
    yield harness
    try:
        harness.check()
    finally:
        harness.clear()
    harness.check()
