"""What users call: pytest's hooks and the command line."""
