"""What torch's operators and layers do. Imports no torch."""
