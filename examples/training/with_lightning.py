"""Lightning, as it is written for torchrun. It knows nothing of Raykorn.

raykorn run --torch --count 4 --gpu 1 -- python with_lightning.py FOLDER
"""

import os
import sys
from pathlib import Path

import lightning
import problem
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = problem.new_model()

    def configure_optimizers(self):
        return problem.new_optimizer(self.model)

    def on_train_start(self):
        self.first_step = self.global_step

    def training_step(self, _batch):
        problem.pause(self.first_step)
        return problem.loss_of(self.model, self.global_rank)


checkpoint = Path(sys.argv[1], "checkpoint.ckpt")
trainer = lightning.Trainer(
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_epochs=problem.STEPS,
    callbacks=[ModelCheckpoint(checkpoint.parent, checkpoint.stem, enable_version_counter=False)],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
line, one_step_for_each_rank = Line(), torch.utils.data.DataLoader(range(trainer.world_size))
trainer.fit(line, one_step_for_each_rank, ckpt_path=checkpoint if checkpoint.exists() else None)
problem.report(line.model, trainer.global_rank, trainer.world_size, line.first_step)
