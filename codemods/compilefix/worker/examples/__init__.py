"""Builds the model and the inputs of an example."""
