"""Stored files: the storage, the layout of its keys, and the integrity of a stored result."""
