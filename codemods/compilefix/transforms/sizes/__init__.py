"""Keeps sizes in Python numbers, and translates numpy code."""
