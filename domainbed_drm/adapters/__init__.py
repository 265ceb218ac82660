"""Methods that look at the unlabelled inputs of the split that is being scored."""
