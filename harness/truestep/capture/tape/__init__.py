"""A forward pass as data: its aten calls, recorded on any device and run again on the CPU."""
