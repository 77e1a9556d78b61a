"""Read the runs of earlier releases: one module for each format version."""
