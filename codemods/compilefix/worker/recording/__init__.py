"""Records the model calls of the user's own command."""
