"""Replaces a branch on a tensor with `torch.where`."""
