"""What the `cerebras` target offers."""
