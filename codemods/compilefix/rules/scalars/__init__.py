"""Rules for Python numbers that change on each call."""
