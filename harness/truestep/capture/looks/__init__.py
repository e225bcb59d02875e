"""What a look at a running job takes of its operator calls, and how it leaves them as they are."""
