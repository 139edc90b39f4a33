"""A model: its graph, its weights, and which of them learn."""
