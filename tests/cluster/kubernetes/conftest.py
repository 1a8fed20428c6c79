import pytest

from tests.cluster.kubernetes.bed import Bed, configure
from tests.cluster.kubernetes.plane import Plane
from tests.cluster.live import Cluster


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with Plane(tmp_path_factory.mktemp("plane")) as plane:
        plane.start()
        yield plane


@pytest.fixture(scope="module")
def kubeconfig(plane):
    return plane.kubeconfig("raykorn", {"token": plane.raykorns_token()})


@pytest.fixture(scope="module")
def scheduler(plane, kubeconfig, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("scheduler")) as cluster:
        configure(cluster, kubeconfig)
        cluster.up()
        yield cluster


@pytest.fixture(scope="module")
def shared_bed(plane, scheduler):
    plane.start_controllers()
    yield (bed := Bed(plane, scheduler))
    bed.kubelet.stop()


@pytest.fixture
def bed(shared_bed):
    shared_bed.enter()
    yield shared_bed
    try:
        shared_bed.check()
    finally:
        shared_bed.clear()
    shared_bed.check()
