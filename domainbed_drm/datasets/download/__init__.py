"""Fetching datasets: sources, transfer, unpacking, and putting them in place."""
