"""Calling operators on the target's device, and logging the calls."""
