"""Putting questions to a target's operators: one by one, compiled, and by chance."""
