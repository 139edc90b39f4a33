"""Optimizers as small immutable values. Their state lives in the session."""
