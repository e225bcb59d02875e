"""Storage: every file that outlives a run, each with one schema and a format version."""
