"""What the runner learns of its node from the raylet's process."""

from __future__ import annotations

import os
from typing import NamedTuple

from . import procfs


class Raylet(NamedTuple):
    env: dict[str, str]
    resources: dict[str, float]  # what the node declares, by Ray's names
    log_folder: str  # where the cluster's processes on this machine write their logs
    node_id: str = ""
    gcs_address: str = ""

    @classmethod
    def of(cls, pid: int) -> Raylet:
        words = os.fsdecode(procfs.read(f"/proc/{pid}/cmdline")).split("\0")
        flags = dict(word.partition("=")[::2] for word in words)
        listed = flags.get("--static_resource_list", "").split(",")
        resources = dict(zip(listed[::2], map(float, listed[1::2]), strict=False))
        named = (flags.get(flag, "") for flag in ("--log_dir", "--node_id", "--gcs-address"))
        return cls(procfs.environment(pid), resources, *named)
