"""Load and validate a job's source model and dataset."""
