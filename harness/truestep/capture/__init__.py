"""Observing a training step, in a worker or in a user's process. Nothing here judges."""
