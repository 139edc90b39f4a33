"""Losses, optimizer rules, and compiling a step."""
