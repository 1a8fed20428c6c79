"""Decides which tests share a cluster, and in what order the workers run them.

Starting a cluster costs more than most tests do, so tests share one through a session fixture. The
tests that use one such fixture form a group, which one worker runs from start to end. The cluster
stops when its group ends, so a worker never has two. It also stops when a test fails, so the next
test gets a fresh one.
"""

import shutil

import pytest

pytest.register_assert_rewrite("tests.cluster.live")

from tests.cluster.live import Cluster  # noqa: E402
from tests.postgres import Postgres  # noqa: E402
from tests.support import HANG_TIMEOUT, need  # noqa: E402

# The session fixtures that hold a cluster. The slowest groups go first, so that the short ones can
# keep both workers busy to the end.
SHARED_CLUSTERS = [
    "two_nodes",
    "three_hosts",
    "control_plane",
    "one_node",
    "plain_ray",
    "with_jaeger",
    "with_recommended_queues",
    "with_own_partition",
    "with_example_queues",
    "with_tls",
    "with_two_users",
]

HAS_FAILED = pytest.StashKey[bool]()


def shared_cluster_of(item):
    return next((name for name in SHARED_CLUSTERS if name in item.fixturenames), None)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """First the groups that share a cluster, then the other files that start Ray, then the rest."""
    starts_ray = {item.path for item in items if item.get_closest_marker("ray")}

    def rank(item):
        if name := shared_cluster_of(item):
            return SHARED_CLUSTERS.index(name)
        return len(SHARED_CLUSTERS) + (0 if item.path in starts_ray else 1)

    items.sort(key=rank)
    for item in items:
        file = item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(shared_cluster_of(item) or file))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        item.stash[HAS_FAILED] = True
    return report


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_teardown(item, nextitem):
    name, keep = shared_cluster_of(item), False
    try:
        yield
        is_wanted = nextitem is not None and shared_cluster_of(nextitem) == name
        keep = is_wanted and HAS_FAILED not in item.stash
    finally:
        if name and not keep:
            # pytest has no public way to end session fixtures early. It sets them up again on use.
            item.session._setupstate.teardown_exact(None)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium."""
    from playwright.sync_api import expect, sync_playwright

    need("chromium")
    expect.set_options(timeout=HANG_TIMEOUT * 1000)
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture
def cluster(tmp_path):
    """A cluster that is not up yet. Whatever the test does with it, `down` must leave nothing."""
    with Cluster(tmp_path) as cluster:
        yield cluster
