"""What `--export` carries of a submitter's environment, and its form as an upload.

The client applies `exportable`, so that no token leaves the submitter's machine. The runner applies
it again, for uploads that other clients have made.
"""

from __future__ import annotations

import os
from collections.abc import Mapping

from .devices import DEVICE_VARIABLES

CALL_PYTHON = "RAYKORN_CALL_PYTHON"  # an executor exports its own interpreter under this name

_KEPT = {"RAYKORN_URL", "RAYKORN_STATE_DIR", "RAYKORN_CA_FILE", CALL_PYTHON, "SLURM_CONF"}
_LEFT_OUT = {
    # The credentials and addresses of a Ray cluster or of its Jobs API.
    *("RAY_JOB_HEADERS", "RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"),
    # These describe the job, of any scheduler or launcher, that the submitter runs in.
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("NODE_RANK", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TRACEPARENT", "TRACESTATE", "RAY_JOB_CONFIG_JSON_ENV_VAR"),
    *("TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS", *DEVICE_VARIABLES),
    # These describe the submitter's machine, or their shell.
    *("HOSTNAME", "PWD", "OLDPWD", "SHLVL", "_"),
}
_PREFIXES_LEFT_OUT = (
    *("RAYKORN_", "RAY_AUTH_", "PET_", "TORCHELASTIC_"),
    *("SLURM_", "SLURMD_", "OMPI_COMM_", "OMPI_MCA_ess", "OMPI_MCA_orte_", "PMI_", "PMIX_"),
)


def exportable(env: Mapping[str, str]) -> dict[str, str]:
    kept = {
        name: value
        for name, value in env.items()
        if name in _KEPT or not (name in _LEFT_OUT or name.startswith(_PREFIXES_LEFT_OUT))
    }
    if "RAYKORN_JOB_ID" in env:  # the submitter is a task, and these were set for it
        kept.pop("OMP_NUM_THREADS", None)
    if "RAYKORN_RAY_GRANT" in env:
        kept = {name: value for name, value in kept.items() if not name.startswith("RAY_")}
        folders = kept.pop("PYTHONPATH", "").split(":")
        if own := [path for path in folders if path and not os.path.isdir(f"{path}/raykorn_node")]:
            kept["PYTHONPATH"] = ":".join(own)
    return kept


def encode(env: Mapping[str, str]) -> bytes:
    """As `env -0` prints it, but sorted, so that the same environment is uploaded once."""
    return b"".join(os.fsencode(f"{name}={value}\0") for name, value in sorted(env.items()))
