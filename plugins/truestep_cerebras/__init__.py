"""The `cerebras` target."""
