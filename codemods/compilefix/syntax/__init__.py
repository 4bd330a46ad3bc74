"""Queries and templates for syntax trees. They need no knowledge of the project."""
