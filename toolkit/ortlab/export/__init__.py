"""Sessions on disk: in one file of our own, and as ORT's artifacts for devices."""
