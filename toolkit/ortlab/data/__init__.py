"""Data as people bring it, into checked batches."""
