"""Likely causes. Each is a hypothesis, and is given only where the numbers fit it."""
