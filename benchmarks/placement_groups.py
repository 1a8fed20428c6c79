"""How many placement groups Ray makes for 5,000 tasks of 30 sizes, by Ray's own table."""

import random
import sys
import time
from itertools import product

from scratch import scratch_cluster

TASKS, TASKS_PER_JOB, TARGET = 5000, 25, 100
SIZES = list(product([0.25, 0.5, 1, 2, 3], ["64Mi", "128Mi", "256Mi", "512Mi", "1Gi", "2Gi"]))
NODE = "{{name: {}, resources: {{cpu: 16, memory: 16Gi}}}}"
CONFIG = f"ray: {{nodes: [{NODE.format('a')}, {NODE.format('b')}]}}"
# The table keeps the groups that were removed. One of its entries is this program's own.
COUNT = "import ray; print(len(ray.util.placement_group_table()) - 1)"


def main() -> None:
    jobs = TASKS // TASKS_PER_JOB
    sizes = [SIZES[number % len(SIZES)] for number in range(jobs)]
    random.Random(0).shuffle(sizes)
    with scratch_cluster(CONFIG) as raykorn:
        raykorn.up()
        client, start = raykorn.client(), time.time()
        ids = [
            client.submit(["true"], count=TASKS_PER_JOB, cpu=cpu, memory=memory)
            for cpu, memory in sizes
        ]
        assert all(client.wait(id).state == "succeeded" for id in ids)
        seconds = time.time() - start
        counter = client.submit([sys.executable, "-c", COUNT], ray=True)
        logs = client.logs(counter, follow=True)
        groups = int(b"".join(chunk.data for chunk in logs if chunk.stream == "stdout"))
    print(f"{TASKS:,} tasks of {len(SIZES)} sizes on two nodes of 16 CPUs, in {seconds:.0f} s")
    print(f"  {'placement groups':16} {groups} (at most {TARGET} wanted)")


if __name__ == "__main__":
    main()
