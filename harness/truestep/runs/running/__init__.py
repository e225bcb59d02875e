"""Running: workers, the requests to them, and the work folder that they share with pytest."""
