"""The command line of compilefix."""
