"""Chooses between one code path and a guarded fork."""
