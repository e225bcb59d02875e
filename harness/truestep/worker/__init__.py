"""Code that runs in the target's interpreter: Python 3.8 and torch 2.0 at the least."""
