"""Operator calls that go through a target's compiler, many in each build."""
