"""Checks that only Cerebras's stack has."""
