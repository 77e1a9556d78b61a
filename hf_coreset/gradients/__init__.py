"""Exact per-row gradient norms, and the loss functions that they differentiate."""
