import pytest

from tests.cluster.live import Cluster, eventually
from tests.tracing.test_tracer import Collector

NODES = """[{name: a, resources: {cpu: 3, memory: 8Gi, gpu: 2}, labels: {rack: r1}},
            {name: b, resources: {cpu: 3, memory: 8Gi, licence: 1}, labels: {rack: r2}}]"""


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def shared(tmp_path_factory, collector):
    """A two-node cluster that a module's tests share."""
    folder = tmp_path_factory.mktemp("shared")
    with Cluster(folder, folder / ("a long state folder " * 8) / "état") as cluster:
        cluster.configure(NODES, "retention: {log_size: 8Mi}")
        cluster.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.endpoint
        cluster.env["RAYKORN_TOKEN"] = "that of whoever ran up"
        cluster.up()
        del cluster.env["RAYKORN_TOKEN"]
        yield cluster


@pytest.fixture
def running(shared):
    """That cluster, which the test must leave in order."""
    yield shared
    for job in shared.get("/jobs"):  # so that a test that fails does not starve the next
        shared.run("cancel", job["id"])
    eventually(lambda: shared.get("/jobs") == [])
    assert shared.get("/audit")["differences"] == []
