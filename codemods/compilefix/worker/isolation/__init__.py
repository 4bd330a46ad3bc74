"""Keeps a job from changing the user's files or a later job."""
