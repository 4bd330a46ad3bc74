"""Trains the model for a few steps and prints the loss."""

import torch
from data import PLACES, make_batch
from model import NextPlace


def example():
    """compilefix finds this function by its name, and validates with what it returns."""
    places, context, target = make_batch()
    return NextPlace(PLACES), (places, context), {"target": target}


def train(steps=20):
    model = NextPlace(PLACES)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        places, context, target = make_batch()
        loss = model(places, context, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"loss after training: {train():.6f}")
