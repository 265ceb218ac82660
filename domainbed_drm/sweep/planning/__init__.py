"""From a sweep's options to its jobs, and to those of them that are due."""
