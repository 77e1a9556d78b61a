"""Decodes and embeds each image of a split once, and keeps the pixels and features in the cache."""
