"""Moves code that cannot be traced into a function or an operator."""
