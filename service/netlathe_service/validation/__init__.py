"""Parsing and validation of job fields that a schema alone cannot check."""
