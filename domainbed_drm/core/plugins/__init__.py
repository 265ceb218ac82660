"""The user's own code: loading it, and telling which version of it made a result."""
