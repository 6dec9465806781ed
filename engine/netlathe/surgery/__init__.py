"""Structural edits, such as channel pruning, that preserve a network's learned function."""
