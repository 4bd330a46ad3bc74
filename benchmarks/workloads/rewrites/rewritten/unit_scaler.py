import torch
import torch.nn as nn


class UnitScaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        h = self.fc(x)
        peak = h.abs().max()
        return h / torch.where(peak > 0, peak, 1)


def example():
    return UnitScaler(), (torch.randn(3, 4),), {}
