"""Moves work from the call to construction or import."""
