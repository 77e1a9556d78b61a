"""The audit: duplicates, leaks, conflicts, label errors, outliers and blank images."""
