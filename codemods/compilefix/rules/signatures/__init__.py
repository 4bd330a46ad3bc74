"""Rules for parameters, results and entry points."""
