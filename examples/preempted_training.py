"""A PyTorch gang of four borrows capacity, is preempted, and resumes from its checkpoint.

It needs `raykorn up --config ray-config.yaml`, and PyTorch.
"""

import sys
import tempfile
import time
from pathlib import Path

from raykorn.cluster import Client

with Client() as client, tempfile.TemporaryDirectory() as folder:
    checkpoint = Path(folder, "checkpoint.pt")
    command = [sys.executable, Path(__file__).with_name("train.py").absolute(), checkpoint]
    on_loopback = {"GLOO_SOCKET_IFNAME": "lo"}
    gang = client.submit(command, queue="root.ml", gang=True, count=4, cpu=1.5, env=on_loopback)
    while not checkpoint.exists() and client.job(gang).finished is None:
        time.sleep(0.1)

    # The other team wants its guarantee back.
    client.wait(client.submit(["sleep", "5"], queue="root.analytics", count=4))

    job = client.wait(gang)
    for attempt, _ in job.tasks[0].runs:
        for chunk in client.logs(job.tasks[0].id, attempt=attempt):
            if chunk.stream == "stdout":
                print(f"attempt {attempt}: {chunk.data.decode()}", end="")
    print(job.id, job.state, job.reason)
