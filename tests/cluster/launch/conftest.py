"""A one-node cluster that is shared by the tests that stop, kill and restart it."""

import pytest

from tests.cluster.live import QUEUES, Cluster


@pytest.fixture(scope="session")
def one_node(tmp_path_factory):
    """It is up or down, as the last test left it."""
    with Cluster(tmp_path_factory.mktemp("one-node")) as cluster:
        yield cluster


@pytest.fixture
def restartable(one_node, tmp_path):
    """That cluster, up, with no unfinished job and a fresh folder. The test may leave it down."""
    if not one_node.state.is_locked():
        one_node.up()
    one_node.cancel_all()
    if one_node.get("/config")["text"] != QUEUES:
        one_node.apply_queues(QUEUES)
    return one_node.in_folder(tmp_path)
