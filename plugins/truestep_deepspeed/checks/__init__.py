"""Checks that only DeepSpeed has."""
