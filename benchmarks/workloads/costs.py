"""Models for the cost of validation."""

import torch
import torch.nn.functional as F
from torch import nn


class MaskedDepthLoss(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.tower = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1),
            nn.GroupNorm(4, width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 1, 1),
        )

    def forward(self, image, depth):
        prediction = self.tower(image)[:, 0]
        valid = depth > 0
        return F.l1_loss(prediction[valid], depth[valid])


class Classifier(nn.Module):
    def __init__(self, width):
        super().__init__()
        blocks = [
            layer
            for _ in range(4)
            for layer in (nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        ]
        self.body = nn.Sequential(nn.Conv2d(3, width, 3), *blocks)
        self.head = nn.Linear(width, 10)

    def forward(self, image):
        return self.head(self.body(image).mean((2, 3)))


class ReferenceEncoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(3))
        self.gru = nn.GRU(width, width, batch_first=True)

    def forward(self, features):
        for convolution in self.convolutions:
            features = nn.ReLU()(convolution(features))
        return self.gru(features.mean(2).transpose(1, 2))[0]


def build_masked_loss():
    return MaskedDepthLoss(32), (torch.randn(4, 3, 64, 64), torch.randn(4, 64, 64)), {}


def build_classifier():
    return Classifier(32), (torch.randn(4, 3, 64, 64),), {}


def build_reference_encoder():
    return ReferenceEncoder(512), (torch.randn(4, 512, 64, 64),), {}
