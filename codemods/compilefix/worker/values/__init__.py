"""Traverses, snapshots and compares values."""
