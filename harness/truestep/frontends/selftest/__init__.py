"""`truestep selftest`: faults planted in any target, and which check catches each."""
