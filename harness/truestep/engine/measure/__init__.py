"""Gauges and twins: how far a result is off, and how far rounding may take it."""
