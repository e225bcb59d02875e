"""The recorder that `truestep watch` puts into each process of a script."""
