"""What training and reporting share: a run's spec and identity, records, registries and files. Imports no torch."""
