"""Losses. Each checks its target in NumPy, and adds its own nodes to the graph."""
