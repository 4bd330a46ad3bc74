"""The scenarios: how an example is varied to reach what it does not reach alone."""
