import torch
from torch import nn


class SignedCompress(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(6, 6)

    def forward(self, x):
        h = self.proj(x)
        up = h > 0
        return torch.where(
            up, torch.sqrt(torch.where(up, h, 1.0)), torch.expm1(torch.where(up, 0.0, h))
        )


def example():
    return SignedCompress(), (torch.randn(4, 6),), {}
