"""Finding, checking and reading datasets."""
