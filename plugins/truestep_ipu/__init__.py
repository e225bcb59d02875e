"""Graphcore IPUs through PopTorch 3.4, as a truestep target."""
