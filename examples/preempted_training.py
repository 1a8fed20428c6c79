"""A gang of four borrows capacity, is preempted, and resumes training from its checkpoint.

Its argument is torchrun, accelerate or lightning, and it needs that library. It also needs
`raykorn up --config ray-config.yaml`.
"""

import sys
import tempfile
import time
from pathlib import Path

from raykorn.cluster import Client

library = sys.argv[1] if sys.argv[1:] else "torchrun"
script = Path(__file__).absolute().parent / "training" / f"with_{library}.py"
launcher = "torchrun" if library == "torchrun" else "python"

with Client() as client, tempfile.TemporaryDirectory() as folder:
    gang = client.submit(
        [Path(sys.executable).with_name(launcher), script, folder],
        queue="root.ml",
        gang=True,
        torch=launcher == "python",  # torchrun itself needs only a gang
        count=4,
        cpu=1.5,
        gpu=1,
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    saved = (Path(folder, "checkpoint"), Path(folder, "checkpoint.ckpt"))
    while not any(map(Path.exists, saved)) and client.job(gang).finished is None:
        time.sleep(0.1)

    # The other team wants its guarantee back.
    client.wait(client.submit(["sleep", "5"], queue="root.analytics", count=4))

    job = client.wait(gang)
    for chunk in client.logs(gang):
        if chunk.stream == "stdout" or job.state != "succeeded":
            print(chunk.data.decode(), end="")
    nodes = sorted({task.node for task in job.tasks})
    print(f"{job.id} {job.state} in attempt {job.tasks[0].attempt}, on nodes {nodes}")
