"""The passes that rules call."""
