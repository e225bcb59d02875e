"""Storing verdicts and showing them."""
