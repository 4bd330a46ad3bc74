"""Rules for branches and loops on tensor values."""
