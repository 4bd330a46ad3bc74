"""Rules for work that belongs before the call."""
