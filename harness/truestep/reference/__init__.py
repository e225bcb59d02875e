"""The CPU reference and the comparisons. It runs in its own process and imports no SDK."""
