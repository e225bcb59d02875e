"""Plain PyTorch as a target. Read `plugin.py`, then `trainer.py`, to see what a plugin is."""
