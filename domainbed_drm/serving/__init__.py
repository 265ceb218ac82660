"""A trained model in use: its file, and the way from raw inputs to predictions."""
