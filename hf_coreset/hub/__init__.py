"""Requests to the Hugging Face Hub, their errors, and card metadata."""
