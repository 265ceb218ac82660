"""From a dataset to a step's batches: splitting, caching, sampling and loading."""
