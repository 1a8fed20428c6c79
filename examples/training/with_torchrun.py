"""DistributedDataParallel, as it is written for torchrun. It knows nothing of Raykorn.

raykorn run --gang --count 4 --gpu 1 -- torchrun with_torchrun.py FOLDER
"""

import os
import sys
from pathlib import Path

import problem
import torch
import torch.distributed as dist

checkpoint = Path(sys.argv[1], "checkpoint")
has_gpu = torch.cuda.is_available()
dist.init_process_group("nccl" if has_gpu else "gloo")
model = problem.new_model().to(int(os.environ["LOCAL_RANK"]) if has_gpu else "cpu")
first_step, rank = 0, dist.get_rank()
if checkpoint.exists():
    first_step, weights = torch.load(checkpoint, map_location="cpu")
    model.load_state_dict(weights)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = problem.new_optimizer(model)

for step in range(first_step, problem.STEPS):
    optimizer.zero_grad()
    problem.loss_of(model, rank).backward()
    optimizer.step()
    if rank == 0:
        torch.save((step + 1, model.module.state_dict()), draft := checkpoint.with_suffix(".new"))
        draft.replace(checkpoint)
    problem.pause(first_step)

problem.report(model, rank, dist.get_world_size(), first_step)
dist.barrier()
dist.destroy_process_group()
