"""The checks in this folder are a user's. tests/test_released*.py run them in their own pytest."""

collect_ignore = ["project", "written", "written-05fada5"]
