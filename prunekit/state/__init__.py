"""A pruner's phases, its summary and its saved form."""
