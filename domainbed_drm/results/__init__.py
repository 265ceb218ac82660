"""From records to tables: loading, model selection, tables and rendering. Imports no torch."""
