"""The comparisons. Each holds an observation against an oracle, and gives a verdict."""
