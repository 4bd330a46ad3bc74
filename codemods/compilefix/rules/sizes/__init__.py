"""Rules for sizes that pass through tensors or numpy."""
