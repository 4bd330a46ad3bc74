"""Rules for checks, messages and timers."""
