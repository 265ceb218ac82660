"""Datasets of image files: finding them, decoding them and augmenting them."""
