"""The types that the host and the worker share. They import no torch, and run on Python 3.9."""
