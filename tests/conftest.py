import pytest

from tests.cluster.live import Cluster


@pytest.fixture
def cluster(tmp_path):
    """A cluster that is not up yet. Whatever the test does with it, `down` must leave nothing."""
    with Cluster(tmp_path) as cluster:
        yield cluster
