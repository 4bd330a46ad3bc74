"""Predicts the next place that a user visits."""

import torch
from einops import rearrange
from torch import nn


class VisitEmbedding(nn.Module):
    def __init__(self, places, width):
        super().__init__()
        self.place = nn.Embedding(places, width)
        self.time = nn.Embedding(24, width)
        self.stay = nn.Linear(1, width)

    def forward(self, places, context):
        x = self.place(places) + self.time(context.hour)
        return x + self.stay(context.duration.unsqueeze(-1))


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x):
        q, k, v = rearrange(self.qkv(x), "b n (s h d) -> s b h n d", s=3, h=self.heads)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1).to(x.device)
        scores = (q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5).masked_fill(future, -1e4)
        weights = nn.Softmax(dim=-1)(scores)
        return rearrange(weights @ v, "b h n d -> b n (h d)")


class NextPlace(nn.Module):
    def __init__(self, places, width=32, heads=4, depth=2):
        super().__init__()
        self.embedding = VisitEmbedding(places, width)
        self.blocks = nn.ModuleList(Attention(width, heads) for _ in range(depth))
        self.head = nn.Linear(width, places)

    def forward(self, places, context, target=None):
        x = self.embedding(places, context)
        for block in self.blocks:
            x = x + block(nn.LayerNorm(x.shape[-1]).to(x.device)(x))
        logits = self.head(x[:, -1])
        if target is None:
            return logits
        criterion = nn.CrossEntropyLoss(ignore_index=0)  # place 0 is padding
        return criterion(logits, target)
