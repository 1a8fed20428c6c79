from contextlib import closing

import pytest

from tests.actors.shim.pod_rig import PodRig


@pytest.fixture
def pod_rig():
    rig = PodRig()
    with closing(rig.journal):
        yield rig
        rig.assert_traces_end_whole()
