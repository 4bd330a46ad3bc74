"""Rules for sizes that depend on tensor values."""
