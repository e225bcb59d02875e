"""The hooks through which pytest drives a run."""
