"""Observing the settings of a script: its groups, its schedules and its embeddings."""
