"""A sweep's folder, and how far its jobs are."""
