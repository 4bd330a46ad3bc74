"""`assert some_list, "message"` where the list holds tensors."""

import torch
import torch.nn.functional as F
from torch import nn


def pad_and_stack(images):
    assert isinstance(images, list), "expected a list"
    assert images, "expected at least one image"
    width = max([image.shape[-1] for image in images])
    return torch.stack([F.pad(image, (0, width - image.shape[-1])) for image in images])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 2, 3)

    def forward(self, images):
        return self.conv(pad_and_stack([image / 255 for image in images]))


def example():
    return Net().eval(), ([torch.randn(3, 5), torch.randn(3, 8)],), {}
