"""Code that runs in pytest's process. It imports no torch and no vendor SDK."""
