"""`truestep watch`: judging a user's own command."""
