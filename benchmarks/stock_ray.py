"""Stock Ray with 16 CPUs, for `processes.py`. It answers each line with one measurement."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STAMP = "date +%s.%N >{}"


def stamped(path: Path) -> float:
    """The time that the STAMP command writes to this file."""
    while not (path.exists() and path.read_text().endswith("\n")):
        time.sleep(0.02)
    return float(path.read_text())


def require_loopback_only(peer: str) -> None:
    """The peers listen on every address that the machine has."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(f"{peer} needs a network with loopback alone; `make bench` gives it one")


def main(kind: str, home: Path) -> None:
    # Without this file, Ray's head probes for a cloud.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    os.environ.update(
        HOME=str(home), RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
    )
    import ray

    found = ray.init(
        num_cpus=16, include_dashboard=kind == "jobs", _temp_dir=str(home), logging_level="error"
    )
    true = ray.remote(lambda: subprocess.run(["true"]).returncode)
    for number, line in enumerate(sys.stdin):
        if kind == "tasks":
            start = time.time()
            assert not any(ray.get([true.remote() for _ in range(int(line))]))
            print("=", int(line) / (time.time() - start), flush=True)
        else:
            from ray.job_submission import JobSubmissionClient

            client, start = JobSubmissionClient(f"http://{found.dashboard_url}"), time.time()
            id = client.submit_job(
                entrypoint=STAMP.format(home / str(number)), entrypoint_num_cpus=1
            )
            started = stamped(home / str(number))
            while not client.get_job_status(id).is_terminal():
                time.sleep(0.1)
            print("=", 1000 * (started - start), flush=True)
    ray.shutdown()


if __name__ == "__main__":
    require_loopback_only("stock Ray")
    with tempfile.TemporaryDirectory(prefix="stock-ray-", dir="/tmp") as folder:
        main(sys.argv[1], Path(folder))
