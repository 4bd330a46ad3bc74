"""Replaces a selection of rows with all rows and a mask."""
