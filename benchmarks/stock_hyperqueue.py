"""HyperQueue with one worker of 16 CPUs, for `processes.py`. It answers each line with a rate."""

import os
import sys
import tempfile
import time
from pathlib import Path

from stock_ray import STAMP, require_loopback_only, stamped


def main(folder: Path) -> None:
    os.environ["TQDM_DISABLE"] = "1"
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    with LocalCluster(str(folder), WorkerConfig(cores=16)) as cluster:
        client = cluster.client()
        for number, line in enumerate(sys.stdin):
            job, stamp = Job(default_workdir=folder), folder / f"stamp-{number}"
            no_files = {"stdout": None, "stderr": None}  # or it makes two for each task
            tasks = [job.program(["true"], **no_files) for _ in range(int(line))]
            # Its client is slow to notice a job's end, so a last task notes the time.
            job.program(["sh", "-c", STAMP.format(stamp)], deps=tasks, **no_files)
            start = time.time()
            assert client.wait_for_jobs([client.submit(job)])
            print("=", len(tasks) / (stamped(stamp) - start), flush=True)


if __name__ == "__main__":
    require_loopback_only("HyperQueue")
    with tempfile.TemporaryDirectory(prefix="hyperqueue-") as folder:
        main(Path(folder))
