"""Running a guarded job to its own end, and judging each look as it comes."""
