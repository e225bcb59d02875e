"""The account of a run while it lasts, and what the terminal shows of it."""
