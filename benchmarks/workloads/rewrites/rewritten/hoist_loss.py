"""A loss module is built in forward."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)
        self.criterion = nn.CrossEntropyLoss(ignore_index=0)

    def forward(self, x, target):
        return self.criterion(self.proj(x), target)


def example():
    return Net().eval(), (torch.randn(3, 4), torch.tensor([1, 0, 3])), {}
