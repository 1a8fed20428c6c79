"""Hugging Face's Accelerate. It knows nothing of Raykorn.

raykorn run --torch --count 4 --gpu 1 -- python with_accelerate.py FOLDER
"""

import sys
from pathlib import Path

import problem
import torch
from accelerate import Accelerator

checkpoint = Path(sys.argv[1], "checkpoint")  # a link to the latest state that is complete
accelerator = Accelerator(cpu=not torch.cuda.is_available())
model = problem.new_model()
model, optimizer = accelerator.prepare(model, problem.new_optimizer(model))
first_step, rank = 0, accelerator.process_index
if checkpoint.exists():
    accelerator.load_state(checkpoint)
    first_step = int(checkpoint.resolve().name)

for step in range(first_step, problem.STEPS):
    optimizer.zero_grad()
    accelerator.backward(problem.loss_of(model, rank))
    optimizer.step()
    accelerator.save_state(checkpoint.with_name(str(step + 1)))
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        (draft := checkpoint.with_suffix(".new")).unlink(missing_ok=True)
        draft.symlink_to(str(step + 1))
        draft.replace(checkpoint)
    problem.pause(first_step)

problem.report(model, rank, accelerator.num_processes, first_step)
accelerator.wait_for_everyone()
accelerator.end_training()
