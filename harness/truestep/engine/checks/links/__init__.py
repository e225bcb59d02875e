"""Judging a watched script, link by link. Each starts from the real output of the one before."""
