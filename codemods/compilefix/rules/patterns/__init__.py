"""Rules that replace one expression or statement."""
