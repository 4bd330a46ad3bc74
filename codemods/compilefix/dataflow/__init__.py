"""Control flow, definitions and uses, value facts, aliases and effects within one function."""
