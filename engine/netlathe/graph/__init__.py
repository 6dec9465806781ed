"""The graph representation of a network: nodes, capture from PyTorch, and channel coupling."""
