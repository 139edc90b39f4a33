"""Summaries, profiles and checks. Nothing here changes a model."""
