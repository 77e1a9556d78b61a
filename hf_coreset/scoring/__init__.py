"""Giving every row its scores, by the command or by the callback."""
