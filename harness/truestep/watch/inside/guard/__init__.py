"""The recorder of a guarded job, which takes a look now and then and otherwise only counts."""
