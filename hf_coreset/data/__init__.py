"""Read datasets from the Hub, from disk and from memory. `source.load_source` is the entry point."""
