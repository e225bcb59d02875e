"""Turning what was observed into findings. It imports no SDK."""
