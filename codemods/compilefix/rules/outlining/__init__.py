"""Rules for code that can only be wrapped or unrolled."""
