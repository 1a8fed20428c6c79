"""Ray Data, Tune and Train, unmodified. Each stays within the job's grant.

raykorn run --queue root.ml --ray --bundles 2 -- python examples/ray_libraries.py
"""

import tempfile
import time
from itertools import accumulate

import ray
from ray import train, tune
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.queue import Queue


def work(_: object = None) -> dict:
    start, group = time.time(), ray.util.get_current_placement_group()
    time.sleep(0.3)
    name = ray.util.placement_group_table(group)["name"] if group else "no group"
    return {"start": start, "end": time.time(), "group": name}


def summarize(library: str, runs: list[dict]) -> None:
    steps = sorted([(run["start"], +1) for run in runs] + [(run["end"], -1) for run in runs])
    peak, groups = max(accumulate(step for _, step in steps)), {run["group"] for run in runs}
    print(f"{library}: {len(runs)} runs, at most {peak} at once, in {', '.join(groups)}")


ray.init()
summarize("Data", ray.data.range(16, override_num_blocks=16).map(work).take_all())

with tempfile.TemporaryDirectory() as folder:
    config = tune.RunConfig(storage_path=folder, verbose=0)
    trials = tune.Tuner(work, tune_config=tune.TuneConfig(num_samples=4), run_config=config).fit()
    summarize("Tune", [trial.metrics for trial in trials])

    runs = Queue(actor_options={"num_cpus": 0})
    DataParallelTrainer(
        lambda: runs.put(work()),
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(storage_path=folder),
    ).fit()
    summarize("Train", [runs.get(), runs.get()])
