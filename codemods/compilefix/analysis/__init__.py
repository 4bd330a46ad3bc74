"""What the source says: names, classes, callers, and what `forward` reaches."""
