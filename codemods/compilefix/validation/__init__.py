"""Starts the worker, and turns its records into verdicts."""
