"""Servers, fault injection, models and datasets for the tests and benchmarks. Not in the wheel."""
