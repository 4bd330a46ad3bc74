"""Turns the edits that rules ask for into text."""
