"""Guesses constructor arguments and inputs, and repairs the guess on each error."""
