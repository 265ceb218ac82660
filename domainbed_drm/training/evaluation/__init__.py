"""From a model and a split to the scores in a record."""
