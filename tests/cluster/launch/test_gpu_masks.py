"""A local cluster's tasks get only the GPUs that `up` could see."""

import pytest

from raykorn.cluster.launch.gpu_masks import gpu_masks, mask_warnings

GPUS = {"a": 2, "cpu-only": 0, "b": 2}


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"])
@pytest.mark.parametrize(
    ("mask", "dealt", "warning"),
    [
        ("4,5,6,7,8", ["4,5", "6,7"], None),
        ("5,7", ["5,7", "5,7"], "shows 2, so tasks will share those"),
        ("3", ["3,3", "3,3"], "shows 1, so tasks will share those"),
        ("", ["-1,-1", "-1,-1"], "shows 0, so tasks will see none"),
    ],
)
def test_the_visible_gpus_are_dealt_out(variable, mask, dealt, warning):
    env = {variable: mask}
    assert [gpu_masks(env, GPUS, node) for node in "ab"] == [{variable: one} for one in dealt]
    expected = [f"the nodes declare 4 GPUs and {variable} {warning}"] if warning else []
    assert (mask_warnings(env, GPUS), gpu_masks(env, GPUS, "cpu-only")) == (expected, {})
