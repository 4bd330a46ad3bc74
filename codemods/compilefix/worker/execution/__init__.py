"""Runs scenarios eagerly and compares their behaviour."""
