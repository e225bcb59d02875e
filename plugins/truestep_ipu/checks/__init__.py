"""Checks that only PopTorch has."""
