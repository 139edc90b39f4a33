"""New heads and adapters."""
