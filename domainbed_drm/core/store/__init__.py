"""What is kept on disk, and how: records, files that are written whole, and locks."""
