"""From runs to a table's numbers: grouping them, selecting a model for each cell, and averaging."""
