"""Dataset loading: from a reference to validated, split and decoded images."""
