"""Runs in the user's interpreter, and needs only torch and the standard library."""
