"""Reads files of data for a model: by its record if it has one, and otherwise deciding that record."""
