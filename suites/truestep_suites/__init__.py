"""The conformance suites. They judge targets, and name no vendor."""
