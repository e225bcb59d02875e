"""Whether a script trains what it means to."""
