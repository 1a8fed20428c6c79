"""Ordinary torch.distributed code, with a checkpoint. It knows nothing of Raykorn."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

checkpoint, steps = Path(sys.argv[1]), 30
dist.init_process_group("gloo")
state = torch.load(checkpoint) if checkpoint.exists() else {"step": 0, "total": torch.zeros(1)}
if dist.get_rank() == 0:
    print(f"starting at step {state['step']} with {dist.get_world_size()} ranks")
seconds_per_step = 0.1 if state["step"] else 5  # the first run is slow, so that it can be preempted

for step in range(state["step"], steps):
    value = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(value)
    state = {"step": step + 1, "total": state["total"] + value}
    if dist.get_rank() == 0:
        torch.save(state, draft := checkpoint.with_suffix(".new"))
        draft.replace(checkpoint)
    time.sleep(seconds_per_step)

if dist.get_rank() == 0:
    print(f"the total after {steps} steps is {state['total'].item():.0f}")
dist.destroy_process_group()
