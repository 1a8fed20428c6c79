"""Listing our placement groups, on real Ray."""

from pathlib import Path

import pytest

from tests.cluster.ray_observer import RayObserver
from tests.support import eventually

pytestmark = pytest.mark.ray

ROOT = str(Path(__file__).parents[3])
SCRIPT = f"""
sys.path.append({ROOT!r})
from tests.cluster.backends.groups_on_ray import listings
"""


def test_only_the_first_listing_reads_the_whole_table_and_later_ones_find_orphans_and_losses(
    running,
):
    with RayObserver(running) as ray:
        eventually(lambda: not ray.groups())  # or the real scheduler may resize an idle block
        ray(f"exec({SCRIPT!r})")
        assert ray("listings()") == {
            "first": [[1, 2], {"whole": 1}],
            "unchanged": [[1, 2], {}],
            "with a stale view": [[1, 2], {"one": 2}],
            "with an orphan and a loss": [[2, 3], {"one": 2}],
        }
    eventually(lambda: not any(node["foreign"] for node in running.get("/nodes")))
