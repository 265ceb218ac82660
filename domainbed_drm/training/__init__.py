"""One run: splits, batches, loop, evaluation, checkpoints."""
