"""Comparisons of whole runs: with a CPU run that goes its own way, or with one another."""
