"""An ordinary Ray program. Granted 2 CPUs, it never runs more than 2 of its 100 tasks at once.

raykorn run --queue root.ml --ray --cpu 2 -- python examples/ray_program.py
"""

import time
from itertools import accumulate

import ray


@ray.remote
def work() -> tuple[float, float]:
    start = time.time()
    time.sleep(0.05)
    return start, time.time()


ray.init()
spans = ray.get([work.remote() for _ in range(100)])
steps = sorted([(start, +1) for start, _ in spans] + [(end, -1) for _, end in spans])
print(f"{len(spans)} tasks, at most {max(accumulate(step for _, step in steps))} at once")
