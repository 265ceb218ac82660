"""Methods that watch any algorithm's training, and offer further models to score."""
