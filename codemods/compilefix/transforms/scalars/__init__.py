"""Keeps a Python number in a tensor."""
