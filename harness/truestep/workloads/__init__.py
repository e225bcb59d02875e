"""Small seeded models and their data. Only `catalog` may be imported without torch."""
