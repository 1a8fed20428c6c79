"""What the three scripts beside this one train: a line, through one point from each rank."""

import time

import torch

STEPS = 40


def new_model():
    return torch.nn.Linear(1, 1)


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.3)


def loss_of(model, rank):
    """Each rank has one point of y = 2x + 1, so only the four together can find that line."""
    x = torch.tensor([[rank - 1.5]], device=next(model.parameters()).device)
    return torch.nn.functional.mse_loss(model(x), 2 * x + 1)


def pause(first_step):
    """The first run is slow, so that it can be preempted."""
    time.sleep(0 if first_step else 5)


def report(model, rank, ranks, first_step):
    slope, intercept = (parameter.item() for parameter in model.parameters())
    print(f"rank {rank} of {ranks}, from step {first_step}: y = {slope:.2f}x + {intercept:.2f}")
