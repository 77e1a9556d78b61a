"""Select a coreset from scores, audit flags and decisions."""
