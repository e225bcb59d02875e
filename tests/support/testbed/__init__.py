"""Targets that exist to test truestep: faulty, odd or broken on purpose."""
