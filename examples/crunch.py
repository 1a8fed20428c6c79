"""Estimates pi for a few seconds, using little CPU. On SIGTERM it says how far it got."""

import os
import random
import signal
import sys
import time

inside = thrown = 0


def preempted(*_: object) -> None:
    sys.exit(f"stopped after {thrown:,} darts")


signal.signal(signal.SIGTERM, preempted)
random.seed(os.environ.get("RAYKORN_TASK_INDEX"))
deadline = time.monotonic() + float(sys.argv[1])
while time.monotonic() < deadline:
    inside += sum(random.random() ** 2 + random.random() ** 2 < 1 for _ in range(10_000))
    thrown += 10_000
    time.sleep(0.1)
print(f"pi is about {4 * inside / thrown:.4f}, from {thrown:,} darts")
