"""Imports a version of the project without running its scripts' work."""
