"""Keeps checks and messages in the graph."""
