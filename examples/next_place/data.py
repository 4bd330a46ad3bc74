"""Synthetic trips: the places that a user visited, and when."""

import torch
from easydict import EasyDict

PLACES = 50


def make_batch(size=8, length=12):
    places = torch.randint(1, PLACES, (size, length))
    context = EasyDict(
        hour=torch.randint(24, (size, length)),
        duration=torch.rand(size, length),
        user=torch.arange(size),  # for reports; the model does not read it
    )
    return places, context, torch.randint(1, PLACES, (size,))
