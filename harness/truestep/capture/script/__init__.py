"""Following the passes, gradient edits and optimizer calls of a loop that is not truestep's."""
