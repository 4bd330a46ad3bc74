"""The local rewrites that are too long for their rule's file."""
