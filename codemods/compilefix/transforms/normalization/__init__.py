"""Respells a function in the form that the other passes match, without changing its meaning."""
