"""The real DeepSpeed engine, 0.18.2 and later, as a truestep target."""
