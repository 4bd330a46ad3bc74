"""Changes parameters and their callers, and registers containers."""
