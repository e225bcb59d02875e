"""The checks in this folder are a user's. Other tests run them in a pytest of their own."""

collect_ignore = ["project", "written", "written-05fada5"]
