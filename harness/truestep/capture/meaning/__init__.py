"""Observing what a script means to train."""
