"""What lives on disk: real datasets and saved synthetic tables."""
