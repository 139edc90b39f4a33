"""Running a model forwards."""
