"""Numerical algorithms: NumPy arrays in, NumPy arrays out. Nothing here depends on datasets, runs or options."""
