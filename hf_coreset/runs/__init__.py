"""The run directory: its format, its state, and the store that writes it."""
