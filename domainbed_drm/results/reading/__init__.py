"""From folders and packs to each run's scores."""
