"""Datasets whose samples are rows of numbers and categories: reading them, and turning them into inputs."""
