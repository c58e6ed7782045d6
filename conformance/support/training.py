"""A small network, and a seeded way to train it."""

import torch
from torch import nn


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(96, 80), nn.ReLU(), nn.Linear(80, 96, bias=False))


def batch(step):
    """21 tokens, which are not a whole number of blocks."""
    return torch.randn(3, 7, 96, generator=torch.Generator().manual_seed(step))


def train(model, steps, run=None):
    """Teach the model to copy its input, and return each step's loss."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=4.0), []
    for step in steps:
        x = batch(step).to(next(model.parameters()).device).requires_grad_()
        loss = ((run or model)(x) - x.detach()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
