"""What every layer uses: errors, events, locks, atomic files and array types."""
