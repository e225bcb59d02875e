"""What the HTML report's templates and scripts are given."""
