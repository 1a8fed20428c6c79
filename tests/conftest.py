import pytest

from tests.cluster.live import Cluster


def pytest_collection_modifyitems(items):
    """The slow files go first, so that the quick ones keep every worker busy to the end."""
    slow = {item.path for item in items if item.get_closest_marker("ray")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture
def cluster(tmp_path):
    """A cluster that is not up yet. Whatever the test does with it, `down` must leave nothing."""
    with Cluster(tmp_path) as cluster:
        yield cluster
