import torch
from torch import nn


class PyramidMixer(nn.Module):
    def __init__(self, dim=4):
        super().__init__()
        self.mix = nn.Linear(dim, dim)

    def forward(self, fine, coarse):
        maps = [fine, coarse]
        sizes = torch.as_tensor([m.shape[-2:] for m in maps], device=fine.device)
        tokens = self.mix(torch.cat([m.flatten(2) for m in maps], 2).transpose(1, 2))
        pieces = tokens.split([h * w for h, w in sizes], dim=1)
        return [
            p.transpose(1, 2).reshape(p.shape[0], -1, h, w)
            for p, (h, w) in zip(pieces, sizes, strict=False)
        ]


def example():
    return PyramidMixer(), (torch.randn(2, 4, 4, 6), torch.randn(2, 4, 2, 3)), {}
