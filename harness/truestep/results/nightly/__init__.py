"""`truestep nightly`: the passes of a night, the history, and what changed in it."""
