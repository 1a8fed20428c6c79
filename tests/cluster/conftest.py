"""The two-node cluster that most tests of real jobs share."""

import pytest

from tests.cluster.live import QUEUES, Cluster
from tests.tracing.test_tracer import Collector

NODES = """[{name: a, resources: {cpu: 3, memory: 8Gi, gpu: 2}, labels: {rack: r1}},
            {name: b, resources: {cpu: 3, memory: 8Gi, licence: 1}, labels: {rack: r2}}]"""

# A test may suspend an actor, which must not be replaced however long the test takes.
SETTINGS = "retention: {log_size: 8Mi}\nsupervisor: {hang_timeout: 1h}"


@pytest.fixture(scope="session")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="session")
def two_nodes(tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("two-nodes")
    with Cluster(folder, folder / ("a long state folder " * 8) / "état") as cluster:
        cluster.configure(NODES, SETTINGS)
        cluster.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.endpoint
        cluster.env["RAYKORN_TOKEN"] = "that of whoever ran up"
        cluster.up()
        del cluster.env["RAYKORN_TOKEN"]
        yield cluster


@pytest.fixture
def running(two_nodes, tmp_path_factory):
    """That cluster, with no unfinished job and a fresh folder. It is audited after the test."""
    yield two_nodes.in_folder(tmp_path_factory.mktemp("test"))
    two_nodes.cancel_all()
    if two_nodes.get("/config")["text"] != QUEUES:
        two_nodes.apply_queues(QUEUES)
    two_nodes.audit()
