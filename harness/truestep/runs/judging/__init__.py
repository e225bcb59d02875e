"""Judging: what a case does with its traces, from asking the reference to failing."""
