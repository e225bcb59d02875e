"""Drawing random numbers on the target's device, and repeating its work."""
