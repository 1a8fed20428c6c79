"""Ray's real autoscaler follows our backlog."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import need

LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "--"]


@pytest.mark.ray
@pytest.mark.long
def test_a_backlog_above_the_maximum_scales_to_the_maximum_and_back_down(tmp_path):
    need("unshare")
    need("ip")
    script = [sys.executable, "-m", "tests.cluster.backends.autoscaled_ray", tmp_path]
    output = subprocess.check_output([*LOOPBACK_ONLY, *script], cwd=Path(__file__).parents[3])
    assert output.decode().splitlines() == [
        "nodes at first: 0",
        "nodes under the backlog: 2",
        "tasks run: 12",
    ]
