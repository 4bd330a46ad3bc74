"""The commands: check, the search for rewrites, and verify."""
