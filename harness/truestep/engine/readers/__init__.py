"""The only part of the engine that opens files: a trace's, and those of a watched script."""
